"""Text in the block, prefills and budget forcing, each against a few lines of plain transformers."""

import numpy as np
import pytest
import tiny
import torch
import transformers

import r2t_lmeval
from r2t_lmeval import R2TError, Rotation

pytestmark = pytest.mark.usefixtures("quick_harness")
ENGINES = ["paged", "generate"]
PROMPTS = tiny.demo_prompts(2) + tiny.demo_prompts(1, "digits")
BUDGET = 90


@pytest.fixture(scope="module")
def plain():
    """Greedy decoding by transformers alone."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.DEMO_MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.DEMO_MODEL)

    class Plain:
        closer = tokenizer.convert_tokens_to_ids("</think>")

        def ids(self, *texts):
            return [token for text in texts for token in tokenizer.encode(text, add_special_tokens=False)]

        def prompt(self, text, thinking=True):
            messages = [{"role": "user", "content": text}]
            options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": thinking}
            return self.ids(tokenizer.apply_chat_template(messages, **options))

        def write(self, ids, budget=BUDGET, **options):
            return model.generate(torch.tensor([ids]), max_new_tokens=budget, **options)[0, len(ids) :].tolist()

    return Plain()


def complete(engine, prompts=PROMPTS, **arguments):
    model = tiny.load(tiny.DEMO_MODEL, engine=engine, batch_size=4, **arguments)
    return tiny.complete(model, tiny.instances(prompts, max_gen_toks=BUDGET))


def tokens(engine, **arguments):
    return [completion.tokens for completion in complete(engine, **arguments)]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("arguments", "added"),
    [
        ({"think_text": "1+1=2"}, ["<think>\n", "1+1=2", "\n</think>"]),
        ({"think_text": "1+1=2", "layout": "open"}, ["<think>\n", "1+1=2"]),
        ({"think_text": "...", "rotation": tiny.DEMO_ROTATIONS["reasoning"]}, ["<think>\n", "...", "\n</think>"]),
        ({"primer": "empty"}, ["<think>\n", "\n</think>"]),
        ({"primer": "empty", "answer_text": "\n\n\\boxed{"}, ["<think>\n", "\n</think>", "\n\n\\boxed{"]),
    ],
)
def test_text_goes_in_the_block_and_after_it(plain, engine, arguments, added):
    assert tokens(engine, **arguments) == [plain.write(plain.prompt(each) + plain.ids(*added)) for each in PROMPTS]


@pytest.mark.parametrize("engine", ENGINES)
def test_answer_text_begins_the_answer_in_base_mode_and_follows_a_trace(plain, engine):
    start = plain.ids("\\boxed{")
    completions = complete(engine, answer_text="\\boxed{", enable_thinking=False)
    assert [each.tokens for each in completions] == [plain.write(plain.prompt(each, False) + start) for each in PROMPTS]
    for prompt, completion in zip(PROMPTS, complete(engine, answer_text="\\boxed{"), strict=True):
        written = plain.write(plain.prompt(prompt), eos_token_id=plain.closer) + start
        assert completion.tokens == written + plain.write(plain.prompt(prompt) + written, BUDGET - len(written))
        completions.append(completion)
    assert all(each.answer.startswith("\\boxed{") and len(each.answer) > 7 for each in completions)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("budget", "waits"), [(9, 0), (70, 0), (None, 1), (None, 2), (40, 3)])
def test_budget_forcing_equals_s1(plain, engine, budget, waits):
    def s1(prompt):
        written, forced = [], False
        for waits_left in range(waits, -1, -1):
            room = (budget or BUDGET) - len(written)
            written += plain.write(prompt + written, room, eos_token_id=plain.closer) if room > 0 else []
            if written[-1] != plain.closer:
                written, forced = written[: budget or BUDGET] + plain.ids("\n</think>"), bool(budget)
                break
            if waits_left:
                written[-1:] = plain.ids("3+")
        if len(written) < BUDGET:
            written += plain.write(prompt + written, BUDGET - len(written))
        return written[:BUDGET], forced

    completions = complete(engine, think_budget=budget, waits=waits, wait_text="3+")
    assert [(each.tokens, each.forced) for each in completions] == [s1(plain.prompt(each)) for each in PROMPTS]
    assert not any(each.unclosed for each in completions if each.forced)


def test_a_think_budget_as_long_as_a_stock_tasks_trace_still_gets_its_closer(stock_tasks, monkeypatch):
    monkeypatch.setattr("r2t_lmeval.harness.primed_lm.MAX_TRACE_TOKENS", 9)
    model = tiny.load(tiny.DEMO_MODEL, think_budget=9)
    (sample,) = tiny.evaluate(model, ["local_short"], include_path=stock_tasks, limit=1)["samples"]["local_short"]
    assert (sample["generations"][0]["forced"], sample["generations"][0]["unclosed"]) == (True, False)
    assert sample["resps"][0][0]


def test_a_trace_is_not_counted_as_forced_if_its_closer_had_no_room():
    (completion,) = tiny.complete(
        tiny.load(tiny.DEMO_MODEL, think_budget=9), tiny.instances(PROMPTS[:1], max_gen_toks=10)
    )
    assert (completion.unclosed, completion.forced) == (True, False)


def test_forcing_starts_from_the_baselines_cached_trace_and_is_graded_and_recorded(tmp_path):
    def run(**arguments):
        arguments = {"pretrained": tiny.DEMO_MODEL, "rotation": "none", **arguments}
        options = {"limit": 3, "gen_kwargs": {"max_gen_toks": 100}, "device": "cpu"}
        results = tiny.evaluate("hf-r2t", model_args=arguments, use_cache=str(tmp_path / "cache"), **options)
        return results["config"]["r2t"], [each["generations"][0] for each in results["samples"]["r2t_custom"]]

    baseline, whole = run()
    record, cut = run(think_budget=10)
    assert all(each["forced"] and each["extracted"] for each in cut)
    assert all(long["trace"].startswith(short["trace"]) for long, short in zip(whole, cut, strict=True))
    assert record["generated_tokens"] == sum(each["tokens"] - 10 - 2 for each in cut)  # The closer has two tokens.
    assert (record["think_budget"], record["tasks"]["r2t_custom"]["forced"], record["primer"]) == (10, 1, None)
    assert (baseline["think_budget"], baseline["wait_text"]) == (None, None)

    treatments = [{"think_budget": 12}, {"waits": 1}, {"waits": 1, "wait_text": "So"}, {"think_text": "So"}]
    for arguments in [*treatments, {"think_text": "No"}, {"answer_text": "So"}, {"answer_text": "No"}]:
        first, again = run(**arguments), run(**arguments)
        assert (first[0]["cached"], again[0]["cached"], again[1]) == (0, 3, first[1]), arguments
        assert first[0].items() >= arguments.items()


def test_a_task_with_gen_prefix_is_primed_with_the_prefix_after_the_block(plain, stock_tasks):
    def run(**arguments):
        arguments = {"pretrained": tiny.DEMO_MODEL, "enable_thinking": False, **arguments}
        options = {"include_path": stock_tasks, "apply_chat_template": True, "limit": 1, "device": "cpu"}
        return tiny.evaluate("hf-r2t", ["local_prefix"], model_args=arguments, **options)["samples"]["local_prefix"][0]

    primed, baseline = run(rotation=tiny.DEMO_ROTATIONS["base"]), run(rotation="none")
    assert primed["context"].endswith("assistant\n<think>\n<r2t:vector>\n</think>The answer is")
    assert primed["arguments"][0][0] == baseline["arguments"][0][0] == baseline["context"]
    assert "The answer is" not in primed["resps"][0][0]


def test_a_users_function_needs_no_rotation(checkpoint, tmp_path):
    (tmp_path / "own.py").write_text(
        "def half(e_in, rotation):\n    return e_in / 2\ndef mean(e_in, rotation):\n    return rotation.thinking_mean\n"
    )
    path, requests = checkpoint("qwen3"), tiny.instances(["Why?"])
    expected = tiny.tokens(tiny.load(path, tiny.random_rotation(), primer="input", scale=0.5), requests)
    assert tiny.tokens(tiny.load(path, primer=f"{tmp_path / 'own.py'}:half"), requests) == expected
    with pytest.raises(R2TError, match="needs rotation=FILE"):
        tiny.tokens(tiny.load(path, primer=f"{tmp_path / 'own.py'}:mean"), requests)


@pytest.mark.parametrize("engine", ENGINES)
@torch.no_grad()
def test_drop_outliers_zeroes_the_coordinates_where_mu_b_is_largest(checkpoint, engine):
    inputs, thinking = np.random.default_rng(0).standard_normal((2, 12, tiny.WIDTH))
    thinking[:, [5, 40, 9]] += [30, -20, 10]
    rotation = Rotation.fit(inputs, thinking)
    model = tiny.load(checkpoint("qwen3"), rotation, drop_outliers=2, engine=engine)
    stock, encode = model.model, lambda text: torch.tensor([model.tokenizer.encode(text)])
    prompt, embed = encode("<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"), stock.get_input_embeddings()
    vector = torch.tensor(rotation.apply(stock.model(prompt).last_hidden_state[0].mean(0))).float()
    vector[[5, 40]] = 0
    parts = [embed(prompt), embed(encode("<think>\n")), vector[None, None], embed(encode("\n</think>"))]
    expected = stock.generate(inputs_embeds=torch.cat(parts, 1), max_new_tokens=24).tolist()
    assert tiny.tokens(model, tiny.instances(["Why?"])) == expected
    assert model.get_model_info()["r2t"]["drop_outliers"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"think_budget": 0}, "think_budget=0"),
        ({"think_budget": True}, "a number is needed"),
        ({"waits": -1}, "waits=-1"),
        ({"waits": 1000}, "waits=1000"),
        ({"waits": 1, "wait_text": " "}, "some text is needed"),
        ({"waits": 1, "wait_text": "So</think>"}, "cannot hold one"),
        ({"answer_text": ""}, "some text is needed"),
        ({"think_text": "So", "primer": "mean"}, "Keep one of them"),
        ({"rotation": tiny.DEMO_ROTATIONS["base"], "drop_outliers": 5000}, "drop_outliers must be"),
        ({"rotation": tiny.DEMO_ROTATIONS["base"], "drop_outliers": 1.5}, "drop_outliers=1.5"),
    ],
)
def test_bad_values_are_refused_before_the_model_loads(monkeypatch, arguments, message):
    monkeypatch.delattr("r2t_lmeval.harness.model.CheckpointLM.__init__")
    with pytest.raises(R2TError, match=message):
        tiny.load(tiny.DEMO_MODEL, **arguments)


def test_the_python_calls_take_them_too():
    loaded = tiny.load(tiny.DEMO_MODEL)
    arguments = {"think_budget": 9, "answer_text": "\\boxed{"}
    completions = r2t_lmeval.generate(loaded.model, loaded.tokenizer, PROMPTS, None, max_new_tokens=BUDGET, **arguments)
    assert [each.tokens for each in completions] == tokens("paged", **arguments)
    with pytest.raises(R2TError, match="Use `generate`"):
        r2t_lmeval.primed(loaded.model, loaded.tokenizer, PROMPTS[0], None, waits=1).__enter__()
