"""The paged engine against transformers' own loop, in float32."""

import random

import pytest
import tiny
import torch
from engine_support import SAMPLED, assert_same, endless, record
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from r2t_lmeval import R2TError
from r2t_lmeval.engines.paged import cache, engine, stepper

FAMILIES = ["qwen3", "qwen2", "phi3", "llama", "mistral", "smollm3", "gemma-e4b", "gemma-31b"]
PROMPTS = ["Hi", "What is 2+2?", "A longer prompt than the window holds, " * 4, "x" * 47, "Why?"]


def ragged(budgets=(150, 3, 70, 90, 1), **generation):
    pairs = zip(PROMPTS, budgets, strict=True)
    return [each for prompt, budget in pairs for each in tiny.instances([prompt], max_gen_toks=budget, **generation)]


def with_frequent_closer(path, requests, **arguments):
    """Random weights rarely write a real closer, so a letter that they do write stands in, and traces get pooled."""
    probe = tiny.load(path, **arguments)
    written = probe.tokenizer.decode(max(tiny.tokens(probe, requests), key=len), skip_special_tokens=True)
    letters = [letter for letter in dict.fromkeys(written) if letter.isascii() and letter.isalnum()]
    return {"think_close": letters[-1] if letters else "Z", **arguments}


@pytest.mark.parametrize(
    ("family", "is_sampled"),
    [
        ("qwen3", True),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in FAMILIES[1:]),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in ("qwen3", "gemma-e4b")),
    ],
)
def test_engines_agree_on_tokens_and_embeddings(checkpoint, family, is_sampled):
    path, requests = checkpoint(family), ragged(**SAMPLED) if is_sampled else ragged()
    for primed in ({}, {"rotation": tiny.random_rotation(), "layout": "open"}):
        arguments = with_frequent_closer(path, requests, enable_thinking=True, **primed)
        expected = tiny.complete(tiny.load(path, engine="generate", batch_size=3, **arguments), requests, pool=True)
        for options in ({}, {"draft_tokens": 0}, {"cache_tokens": 1}, {"draft_tokens": 3}):
            model = tiny.load(path, **options, **arguments)
            assert_same(tiny.complete(model, requests, pool=True), expected)
            assert record(model)["engine"] == "paged"
        assert any(completion.thinking_embedding is not None for completion in expected)


@pytest.mark.parametrize("family", ["qwen3", "gemma-e4b", "gemma-31b"])
@pytest.mark.slow
def test_preempted_sequences_resume_with_the_same_result(checkpoint, family):
    path = checkpoint(family)
    requests = tiny.instances(PROMPTS, max_gen_toks=600, temperature=0.7, top_k=3)
    arguments = with_frequent_closer(path, requests, rotation=tiny.random_rotation(), enable_thinking=True)
    cramped, roomy = (endless(tiny.load(path, cache_tokens=size, **arguments)) for size in (1100, None))
    assert_same(tiny.complete(cramped, requests, pool=True), tiny.complete(roomy, requests, pool=True))
    assert record(cramped)["set_aside"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("generation", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_engines_agree_on_the_demo_model(generation):
    requests = tiny.instances(tiny.demo_prompts(12), max_gen_toks=100, **generation)
    for rotation in (None, tiny.DEMO_ROTATIONS["reasoning"]):
        plain = tiny.load(tiny.DEMO_MODEL, rotation, engine="generate", batch_size=4)
        expected = tiny.complete(plain, requests, pool=True)
        assert all(completion.thinking_embedding is not None for completion in expected)
        for options in ({}, {"draft_tokens": 3}, {"draft_tokens": 0}, {"max_batch_size": 1}):
            model = tiny.load(tiny.DEMO_MODEL, rotation, **options)
            assert_same(tiny.complete(model, requests, pool=True), expected)
            assert (record(model)["tokens_per_step"] > 1) == (options.get("draft_tokens") != 0)


@pytest.mark.slow
def test_engines_agree_on_smollm(hub_model):
    requests = [*ragged((12, 3, 9, 6, 1)), *ragged((5, 12, 2, 7, 9), **SAMPLED)]
    arguments = {"rotation": tiny.random_rotation(576), "layout": "open", "think_close": "the"}
    paged, plain = (
        tiny.load(hub_model(tiny.SMOLLM), engine=name, batch_size=8, **arguments) for name in ("paged", "generate")
    )
    assert_same(tiny.complete(paged, requests, pool=True), tiny.complete(plain, requests, pool=True))


class RunningAhead(stepper.EagerRunner):
    """A GPU's schedule on the CPU: batches are padded, and results are read one step late."""

    lag = 1

    def launch(self, slots, drafts, pooling):
        padding = [self._stepper.padding_slot] * (stepper.padded_size(len(slots)) - len(slots))
        result = super().launch(slots + padding, drafts, pooling)
        return lambda: [output if output is None else output[: len(slots)] for output in result()]


@pytest.mark.slow
@settings(max_examples=10, deadline=None, derandomize=True, phases=[Phase.generate])
@given(
    family=st.sampled_from(["qwen3", "gemma-e4b", "gemma-31b"]),
    seed=st.integers(0, 10**6),
    drafts=st.integers(1, 6),
    cache_tokens=st.sampled_from([None, 1, 400]),
    top_k=st.sampled_from([1, 2, 3]),
    runner=st.sampled_from([stepper.EagerRunner, RunningAhead]),
)
def test_drafting_changes_nothing(checkpoint, family, seed, drafts, cache_tokens, top_k, runner):
    """Ends, closers, stop strings and budgets are taken from the model's own output, so they fall inside drafts."""
    rng, path = random.Random(seed), checkpoint(family)
    prompts = ["ab" * rng.randint(1, 40) for _ in range(3)]
    generation = {"temperature": 0.3, "top_k": top_k, "max_gen_toks": rng.randint(40, 160), "repeats": 2}
    probe = tiny.load(path, enable_thinking=True)
    torch.manual_seed(seed)
    written = rng.choice(tiny.tokens(probe, tiny.instances(prompts, **generation)))
    closer, stop = (probe.tokenizer.decode(written[at : at + 2]).strip() or "Z" for at in (len(written) // 3, -3))
    requests = tiny.instances(prompts, until=[stop], eos_token_id=[rng.choice(written[-9:])], **generation)

    arguments = {"enable_thinking": True, "think_close": closer}
    expected = tiny.complete(tiny.load(path, draft_tokens=0, **arguments), requests, pool=True)
    drafting = tiny.load(path, draft_tokens=drafts, cache_tokens=cache_tokens, **arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "EagerRunner", runner)
        assert_same(tiny.complete(drafting, requests, pool=True), expected)


@pytest.mark.parametrize("family", ["qwen3", "gemma-e4b"])
@pytest.mark.slow
def test_drafting_while_running_ahead_and_preempting(checkpoint, family, monkeypatch):
    requests = tiny.instances(PROMPTS, max_gen_toks=400, temperature=0.2, top_k=2)
    expected = tiny.complete(endless(tiny.load(checkpoint(family))), requests)
    monkeypatch.setattr(engine, "EagerRunner", RunningAhead)
    model = endless(tiny.load(checkpoint(family), draft_tokens=4, cache_tokens=800))
    assert_same(tiny.complete(model, requests), expected)
    assert record(model)["set_aside"] > 0
    assert record(model)["tokens_per_step"] > 1


def test_the_prompt_is_read_once_for_all_its_samples_and_pooling_adds_no_pass():
    model = tiny.load(tiny.DEMO_MODEL, tiny.DEMO_ROTATIONS["reasoning"], draft_tokens=0)
    seen = []
    model.model.get_decoder().norm.register_forward_hook(lambda _, inputs, out: seen.append(out.shape[:2].numel()))
    requests = tiny.instances(tiny.demo_prompts(1), repeats=3, max_gen_toks=100, **SAMPLED)
    completions = tiny.complete(model, requests, pool=True)
    prompt = model.tokenizer.encode(model.apply_chat_template([{"role": "user", "content": requests[0].args[0]}]))
    block = [*model.tokenizer.encode("<think>\n"), 0, *model.tokenizer.encode("\n</think>")]
    assert sum(seen) == len(prompt) + len(block) + sum(len(each.tokens) - 1 for each in completions)


def test_a_window_frees_its_old_pages():
    table = cache.PageTable(100, cache.pages_for(10**6, 100), 1, 20_000, torch.device("cpu"))
    for length in range(1, 20_000, 7):
        assert table.reserve(0, length - 1, length + 6)
        assert table.in_use <= 3


@pytest.mark.parametrize(
    ("family", "generation", "reason"),
    [
        ("gpt2", {}, "gpt2"),
        ("qwen3", {"num_beams": 3}, "num_beams"),
        ("qwen3", {"repetition_penalty": 1.7}, "repetition_penalty"),
        ("qwen3", {"no_repeat_ngram_size": 1}, "no_repeat_ngram_size"),
    ],
)
def test_what_the_paged_engine_lacks_goes_to_generate_and_is_honoured(checkpoint, family, generation, reason):
    model, requests = tiny.load(checkpoint(family), batch_size=4), tiny.instances(PROMPTS, **generation)
    for request, written in zip(model.compose(requests), tiny.tokens(model, requests), strict=True):
        ids = torch.tensor([request.context.tokens])
        assert written == model.model.generate(ids, max_new_tokens=24, **generation)[0, ids.shape[1] :].tolist()
    assert record(model)["engine"] == "generate"
    assert reason in record(model)["engine_reason"]
    with pytest.raises(R2TError, match=reason):
        tiny.tokens(tiny.load(checkpoint(family), engine="paged"), requests)


def test_samplers_that_only_transformers_has_are_seeded_per_request(checkpoint):
    model = tiny.load(checkpoint("qwen3"), tiny.random_rotation(), batch_size=4)
    requests = tiny.instances(PROMPTS[:3], repeats=2, temperature=1.0, typical_p=0.9)
    together = tiny.tokens(model, requests)
    assert tiny.tokens(model, requests[4:]) == together[4:]
    assert together[0] != together[1]


@pytest.mark.parametrize("name", ["paged", "generate"])
def test_logits_that_are_not_numbers_are_an_error(checkpoint, name):
    model = tiny.load(checkpoint("qwen3"), engine=name)
    model.model.get_decoder().norm.weight.data[0] = torch.nan
    with pytest.raises(R2TError, match="not finite"):
        tiny.tokens(model, tiny.instances(PROMPTS))
