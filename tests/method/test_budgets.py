"""No token is generated twice, whatever the budgets."""

import random

import numpy as np
import pytest
import tiny

from r2t_lmeval import Rotation
from r2t_lmeval.cli import main
from r2t_lmeval.engines.cache import Store

pytestmark = pytest.mark.usefixtures("quick_harness")
REASONING = tiny.DEMO_ROTATIONS["reasoning"]


def run(budget, cache=None, **arguments):
    results = tiny.evaluate(
        "hf-r2t",
        model_args={"pretrained": tiny.DEMO_MODEL, "rotation": "none", **arguments},
        gen_kwargs={"max_gen_toks": budget, "temperature": 1.2},
        metadata={"repeats": 2},
        limit=4,
        device="cpu",
        use_cache=cache and str(cache),
    )
    samples = results["samples"]["r2t_custom"]
    logged = [(each["resps"], each["generations"]) for each in samples]
    tokens = sum(generation["tokens"] for each in samples for generation in each["generations"])
    return logged, tokens, results["config"]["r2t"].get("generated_tokens")


@pytest.mark.parametrize("arguments", [{}, {"rotation": REASONING}, {"rotation": REASONING, "engine": "generate"}])
def test_a_raised_budget_generates_only_the_missing_tokens_and_a_lowered_one_none(tmp_path, arguments):
    held = 0
    for budget in (9, 20, 100, 13, 200):
        fresh, tokens, paid = run(budget, **arguments)
        assert paid == tokens
        assert run(budget, tmp_path / "cache", **arguments) == (fresh, tokens, max(tokens - held, 0))
        held = max(held, tokens)


@pytest.mark.parametrize("engine", ["paged", "generate"])
@pytest.mark.parametrize("extras", [{}, {"repetition_penalty": 1.3}, {"min_new_tokens": 5}])
def test_any_order_of_budgets_and_stop_strings_gives_fresh_runs_completions(checkpoint, tmp_path, engine, extras):
    options = {"rotation": tiny.random_rotation(), "engine": "auto" if extras else engine, "batch_size": 4}
    cached, fresh = tiny.load(checkpoint("qwen3"), **options), tiny.load(checkpoint("qwen3"), **options)
    cached.use_store(Store(tmp_path / "cache_rank0.db"))
    draw = random.Random(0)
    for _ in range(5):
        settings = {"max_gen_toks": draw.randint(1, 30), "until": draw.sample("aeiou123", 2), "temperature": 0.9}
        requests = tiny.instances(["Why?", "And then, why not?"], repeats=2, **settings, **extras)
        for ours, expected in zip(tiny.complete(cached, requests), tiny.complete(fresh, requests), strict=True):
            assert (ours.tokens, ours.answer, ours.finish_reason) == (
                expected.tokens,
                expected.answer,
                expected.finish_reason,
            )


def test_a_fit_is_the_same_from_cut_continued_and_unpooled_samples(tmp_path):
    def fit(budget, cache):
        command = f"fit --model {tiny.DEMO_MODEL} --problems {tiny.DEMO_PROBLEMS['sums']} --limit 4 --overwrite"
        command += f" --gen_kwargs max_gen_toks={budget} --use_cache {tmp_path / cache} --output {tmp_path / 'r'}"
        with tiny.generated() as requests:
            status = main(command.split())
        return Rotation.load(tmp_path / "r").thinking if status == 0 else None, requests

    expected, _ = fit(100, "fresh")
    lower, requests = fit(90, "fresh")
    np.testing.assert_array_equal(lower, expected)
    assert not requests

    assert fit(10, "cut")[0] is None
    continued, requests = fit(100, "cut")
    np.testing.assert_allclose(continued, expected, atol=1e-4)
    assert [len(request.written) for request in requests] == [10] * 4

    arguments = {"pretrained": tiny.DEMO_MODEL, "rotation": "none"}
    options = {"limit": 4, "gen_kwargs": {"max_gen_toks": 100}, "use_cache": str(tmp_path / "run"), "device": "cpu"}
    tiny.evaluate("hf-r2t", model_args=arguments, **options)
    unpooled, requests = fit(100, "run")
    np.testing.assert_allclose(unpooled, expected, atol=1e-4)
    assert not requests


@pytest.mark.parametrize("arguments", [{}, {"enable_thinking": False}, {"think_budget": 7}, {"waits": 1}])
def test_the_answers_under_smaller_budgets_are_those_of_real_runs(arguments):
    model, prompts = tiny.load(tiny.DEMO_MODEL, **arguments), tiny.demo_prompts(4) + tiny.demo_prompts(4, "digits")
    responses = model.generate_until(tiny.instances(prompts, max_gen_toks=100, temperature=1.5), disable_tqdm=True)
    for budget in (8, 12, 16, 24, 32, 48):
        real = model.generate_until(tiny.instances(prompts, max_gen_toks=budget, temperature=1.5), disable_tqdm=True)
        for response, expected in zip(responses, real, strict=True):
            is_whole = len(response.completion.tokens) <= budget
            assert (response if is_whole else response.cut_answers().get(budget, "")).strip() == expected.strip()
