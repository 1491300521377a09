import pytest
import tiny
import torch
import transformers
from engine_support import SAMPLED, assert_same, record

from benchmarks.drafting import tokens_per_step
from benchmarks.traces import load_traces
from benchmarks.workloads import SHAPES
from r2t_lmeval.engines import cpu
from r2t_lmeval.engines.paged import attention
from r2t_lmeval.engines.paged.drafting import HISTORY, RETRY_EVERY, Drafter, DraftPolicy, Drafts

GIGABYTE = 10**9


def teach(drafter, tokens, problem):
    for end in range(len(tokens)):
        history = ([0] * HISTORY + tokens)[end : end + HISTORY + 1]
        drafter.learn(torch.tensor([history]), torch.tensor([problem]), torch.tensor([1]))


def guess(drafter, recent, problem, count=1):
    tokens, _ = drafter.propose(torch.tensor([([99] * HISTORY + recent)[-HISTORY:]]), torch.tensor([problem]), count)
    return tokens[0].tolist()


def test_the_longest_known_suffix_wins_then_the_commonest_continuation():
    drafter = Drafter(1000, torch.device("cpu"))
    teach(drafter, [1, 2, 7, 8, 9, 3, 2, 5, 4, 2, 5, 6, 2, 5, 6, 6, 2, 4], problem=1)
    assert guess(drafter, [1, 2], problem=1, count=3) == [7, 8, 9]
    assert guess(drafter, [2], problem=1) == [5]
    assert guess(drafter, [1, 2], problem=2) != [7]


def test_the_table_stays_small():
    assert Drafter(240 * 32768, torch.device("meta"))._entries.nbytes < 70e6


@pytest.mark.slow
def test_real_traces_give_the_promised_tokens_per_step(shared, hub_model):
    problems = load_traces(shared / "speed" / "traces.jsonl", hub_model(tiny.SMOLLM))
    assert tokens_per_step(problems, siblings=False) >= 1.5
    assert tokens_per_step(problems, siblings=True) >= 1.7


def policy_for(device, monkeypatch):
    """For Qwen3-4B's shape, in bfloat16."""
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**SHAPES["qwen3-4b"])
        model = cpu.in_bfloat16(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    monkeypatch.setattr(type(model), "device", torch.device(device))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    return DraftPolicy(model, None)


def drafted_share(sequences, cache_bytes, tokens_per_step, policy):
    drafted = []
    for _ in range(20 * RETRY_EVERY):
        drafted.append(policy.choose(sequences, cache_bytes).count > 0)
        if drafted[-1]:
            policy.observe(sequences, sequences * tokens_per_step)
    return sum(drafted[-640:]) / 640


def test_the_policy_drafts_only_where_it_pays(monkeypatch):
    assert drafted_share(30, 36 * GIGABYTE, 1.5, policy_for("cuda", monkeypatch)) == 1
    assert drafted_share(256, 8 * GIGABYTE, 1.5, policy_for("cuda", monkeypatch)) < 0.02
    assert drafted_share(30, 36 * GIGABYTE, 1.05, policy_for("cuda", monkeypatch)) < 0.02


def test_the_policy_notices_when_drafts_start_to_pay(monkeypatch):
    policy = policy_for("cuda", monkeypatch)
    assert drafted_share(4, GIGABYTE, 1.0, policy) < 0.02
    assert drafted_share(4, GIGABYTE, 1.8, policy) == 1


def test_on_a_cpu_a_larger_batch_needs_surer_guesses_and_then_takes_none(monkeypatch):
    policy = policy_for("cpu", monkeypatch)
    two, eight, many = (policy.choose(sequences, GIGABYTE // 10) for sequences in (2, 8, 32))
    assert 0.1 < two.least_chance < 0.2 < eight.least_chance < 0.5
    assert (two.count, eight.count, many.count) == (3, 3, 0)


def test_a_guess_is_surer_the_longer_its_match_and_no_surer_than_the_one_before():
    drafter = Drafter(1000, torch.device("cpu"))
    teach(drafter, list(range(1, 20)), problem=1)
    recent = torch.tensor([[1, 2, 3, 4, 5, 6], [50, 50, 50, 50, 50, 6], [50] * 6])
    _, chances = drafter.propose(recent, torch.tensor([1] * 3), 3)
    assert chances[0, 0] > chances[1, 0] > chances[2, 0] == 0
    assert (chances[:2].diff() < 0).all()


def test_a_cpu_drafts_by_default_and_writes_what_plain_decoding_does():
    requests = tiny.instances(tiny.demo_prompts(3), max_gen_toks=80, **SAMPLED)
    plain, first, second = (tiny.load(tiny.DEMO_MODEL, **options) for options in ({"draft_tokens": 0}, {}, {}))
    expected = tiny.complete(plain, requests, pool=True)
    for model in (first, second):
        assert_same(tiny.complete(model, requests, pool=True), expected)
    assert record(first)["tokens_per_step"] == record(second)["tokens_per_step"] > record(plain)["tokens_per_step"] == 1


@pytest.mark.parametrize(("family", "least_chance"), [("qwen3", 0.1), ("gemma-e4b", 0.05)])
def test_dropping_unlikely_guesses_saves_rows_and_changes_nothing(checkpoint, family, least_chance, monkeypatch):
    prompts = ["ab" * 30, "Why?", "The same words. " * 9]
    requests = tiny.instances(prompts, max_gen_toks=70, temperature=0.3, top_k=2)
    expected = tiny.tokens(tiny.load(checkpoint(family), engine="generate", batch_size=3), requests)
    monkeypatch.setattr(attention, "GATHERED_TOKENS", 520)  # So that the batch has parts of unlike widths.
    monkeypatch.setattr(DraftPolicy, "choose", lambda *_: Drafts(3, least_chance))
    model, rows = tiny.load(checkpoint(family)), set()
    model.model.get_output_embeddings().register_forward_hook(lambda _, inputs, out: rows.add(out.shape[1]))
    assert tiny.tokens(model, requests) == expected
    assert {5, 7} & rows  # Which no step of equal widths has.
    assert record(model)["tokens_per_step"] > 1
