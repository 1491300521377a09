"""`vllm-r2t` against `hf-r2t`, in float32, on vLLM's real engine. Each engine is started once."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import vllm_support as support
from PIL import Image

# isort: split
import tiny

from r2t_lmeval import R2TError
from r2t_lmeval.engines.vllm import engine as vllm_engine

TOLERANCE = 2e-4
TOKENS = 8
PROMPTS = ["Hi.", "A longer prompt, which is read in several pieces and fills more than one page of the cache."]
SETUPS = {
    "qwen3": ("qwen3", {}),
    "gemma-e4b": ("gemma-e4b", support.WITH_IMAGES),
    "gemma-31b": ("gemma-31b", support.WITH_IMAGES),
    "experts": ("qwen3_moe", {}),
    "tensor-parallel": ("qwen3", {"tensor_parallel_size": 2, "environment": support.IN_PROCESSES}),
    "pipeline-parallel": ("qwen3", {"pipeline_parallel_size": 2, "environment": support.IN_PROCESSES}),
}


@pytest.fixture(scope="module", params=SETUPS)
def models(request, tmp_path_factory):
    family, arguments = SETUPS[request.param]
    folder = support.save_checkpoint(tmp_path_factory.mktemp(family), family)
    with support.loaded(folder, **arguments) as model:
        yield SimpleNamespace(name=request.param, vllm=model, hf=tiny.load(folder))
    assert not support.processes_of_vllm(psutil.Process()), "close() left some behind"


def configure(models, *rotation, **method):
    for model in (models.vllm, models.hf):
        support.configure(model, *rotation, **method)


@contextmanager
def log_probabilities_of(model):
    """Those that vLLM's sampler gives the tokens as it generates them, for each request in turn."""
    engine, for_generating, scores = model.model.llm_engine, vllm_engine.generation_parameters, defaultdict(list)
    step, in_order = engine.step, []

    def with_scores(request):
        settings = for_generating(request)
        settings.logprobs = 0
        return settings

    def step_and_note():
        outputs = step()
        for output in outputs:
            written = output.outputs[0]
            if written.logprobs:
                number = int(output.request_id.removeprefix("r2t-"))
                scores[number] += [each[t].logprob for t, each in zip(written.token_ids, written.logprobs, strict=True)]
        return outputs

    with (
        mock.patch.object(vllm_engine, "generation_parameters", with_scores),
        mock.patch.object(engine, "step", step_and_note),
    ):
        yield in_order
    in_order += [scores[number] for number in sorted(scores)]


def reference(model, instances):
    """The greedy tokens of `hf-r2t`, and their log-probabilities."""
    requests = model.compose(instances)
    tokens = [completion.tokens for completion in support.complete(model, requests)]
    scores = []
    for request, written in zip(requests, tokens, strict=True):
        contexts = [request.context.followed_by(written[:index]) for index in range(len(written))]
        scores += [-score.nll for score in model.pipeline.score(contexts, [[token] for token in written])]
    return tokens, scores


def assert_same_answers(models, instances):
    expected_tokens, expected_scores = reference(models.hf, instances)
    with log_probabilities_of(models.vllm) as scores:
        tokens = tiny.tokens(models.vllm, instances)
    np.testing.assert_allclose(scores[0][0], expected_scores[0], atol=TOLERANCE)
    assert tokens == expected_tokens
    np.testing.assert_allclose(np.concatenate(scores), expected_scores, atol=TOLERANCE)
    return tokens


@pytest.mark.parametrize("layout", [None, "closed", "open"])
def test_greedy_tokens_and_log_probabilities_equal_those_of_hf(models, layout):
    configure(models, *([tiny.random_rotation()] if layout else []), layout=layout or "closed")
    assert_same_answers(models, tiny.instances(PROMPTS, max_gen_toks=TOKENS))


def test_that_comparison_fails_when_the_injection_is_off(models):
    configure(models, tiny.random_rotation())
    build = vllm_engine.build_input

    def build_without_primer(renderer, context):
        return build(renderer, replace(context, primer=None))

    with (
        mock.patch.object(vllm_engine, "build_input", build_without_primer),
        pytest.raises(AssertionError, match="Not equal to tolerance"),
    ):
        assert_same_answers(models, tiny.instances(PROMPTS, max_gen_toks=TOKENS))


def test_the_prefix_cache_tells_primers_of_several_vectors_apart(models, tmp_path):
    (tmp_path / "long.py").write_text("def primer(e_in, rotation):\n    return rotation.thinking[[0, 1, 2] * 12]\n")
    answers = []
    for scale in (1, -1):  # The same tokens, with more than a page of vectors.
        configure(models, tiny.random_rotation(), primer=f"{tmp_path}/long.py:primer", scale=scale)
        answers.append(assert_same_answers(models, tiny.instances(PROMPTS[:1], max_gen_toks=3)))
    assert answers[0] != answers[1]


def test_pooled_states_equal_those_of_hf(models):
    """A random model closes no trace, so the closer is a character that it happens to write."""
    configure(models)
    instances = tiny.instances(PROMPTS, max_gen_toks=TOKENS)
    np.testing.assert_allclose(tiny.embed(models.vllm, instances), tiny.embed(models.hf, instances), atol=1e-4)

    configure(models, tiny.random_rotation(), layout="open")
    instances = tiny.instances([*PROMPTS, "Why?"], max_gen_toks=16)
    requests = [replace(each, pool=True) for each in models.hf.compose(instances)]
    closing = []
    for request, completion in zip(requests, support.complete(models.hf, requests), strict=True):
        pieces = [models.hf.tokenizer.decode([token]) for token in completion.tokens]
        new = [piece for n, piece in enumerate(pieces) if n > 1 and piece not in "".join(pieces[:n])]
        if closers := [piece for piece in new if piece.isascii() and piece.strip()]:
            rules = replace(request.rules, delimiters=replace(request.rules.delimiters, closer=closers[0]))
            closing.append(replace(request, rules=rules))
    assert closing
    ours, theirs = (support.complete(model, closing) for model in (models.vllm, models.hf))
    for mine, expected in zip(ours, theirs, strict=True):
        assert (mine.trace, mine.answer) == (expected.trace, expected.answer)
        np.testing.assert_allclose(mine.thinking_embedding, expected.thinking_embedding, atol=1e-4)


@pytest.mark.parametrize("models", ["qwen3"], indirect=True)
def test_each_argument_of_the_method_gives_the_tokens_of_hf(models, tmp_path):
    (tmp_path / "own.py").write_text("def primer(e_in, rotation):\n    return -e_in\n")
    treatments = [
        {},
        {"think_text": "I am done."},
        {"think_text": "First,", "layout": "open"},
        {"answer_text": "So", "enable_thinking": False},
        {"think_budget": 1},
        {"think_budget": 1, "answer_text": "So"},
        {"waits": 1},
        {"waits": 2, "wait_text": "Hm"},
        {"rotation": tiny.random_rotation()},
        {"rotation": tiny.random_rotation(), "drop_outliers": 32},
        {"primer": "empty"},
        {"primer": f"{tmp_path}/own.py:primer"},
    ]
    few_tokens = support.writing_only(models.hf, [*"abcdefgh", "</think>"])
    instances = tiny.instances(PROMPTS[:1], max_gen_toks=12, **few_tokens)
    answers = []
    for treatment in treatments:
        configure(models, **{"enable_thinking": True} | treatment)
        ours, theirs = (tiny.complete(model, instances)[0] for model in (models.vllm, models.hf))
        assert vars(ours) == vars(theirs), treatment
        answers.append(models.hf.tokenizer.decode(ours.tokens))
    assert len(set(answers)) == len(treatments), f"Some had no effect: {answers}"


def test_both_know_the_weights_by_the_same_names(models):
    assert models.vllm.pipeline.model.fingerprint == models.hf.pipeline.model.fingerprint
    ours, theirs = models.vllm.get_model_info(), models.hf.run_info()
    assert (ours["model_weights"], ours["model_identity"]) == (theirs["model_weights"], theirs["model_identity"])
    assert (ours["r2t"]["backend"], ours["model_dtype"]) == ("vllm", str(models.hf.model.dtype))
    assert set(models.vllm.pipeline.model.cache_keys("")).isdisjoint(models.hf.pipeline.model.cache_keys(""))


@pytest.mark.parametrize("primed", [False, True])
def test_images_work_or_are_refused_before_generation(models, primed):
    noise = np.random.default_rng(1).integers(256, size=(2, 48, 48, 3), dtype=np.uint8)
    images = [Image.fromarray(pixels) for pixels in noise]
    instances = tiny.instances(["What is it?"] * 2, images=images, max_gen_toks=4)
    configure(models, *([tiny.random_rotation()] if primed else []))
    if models.name == "gemma-e4b":
        assert_same_answers(models, instances)
        first, second = tiny.embed(models.vllm, instances)
        assert np.abs(first - second).max() > 0.01
        instances[1].args[2]["visual"] = images  # One more than limit_mm_per_prompt allows.
    cause = {"gemma-e4b": "2 image", "gemma-31b": "both ways within an image"}.get(models.name, "image")
    with log_probabilities_of(models.vllm) as generated, pytest.raises(R2TError, match=cause):
        tiny.tokens(models.vllm, instances)
    assert not generated
    assert not models.vllm.model.llm_engine.has_unfinished_requests()
