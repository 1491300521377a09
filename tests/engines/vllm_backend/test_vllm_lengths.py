"""The room that vLLM is given where the user names no `max_model_len`."""

import logging
import shutil
from pathlib import Path
from unittest import mock

import pytest
import vllm_support as support

# isort: split
import tiny
from lm_eval.api.instance import Instance

from r2t_lmeval import R2TError, legacy
from r2t_lmeval.engines.cache import Store
from r2t_lmeval.harness import vllm_model

# 12 greedy tokens of thought for each of two demo prompts: with no max_model_len, and with 512.
RELEASED_CACHE = Path(__file__).with_name("93431fd_rank0.db")


@pytest.fixture(scope="module")
def model():
    """The demo model has a context of 4096 tokens, so the usual lengths are scaled down."""
    with (
        mock.patch.multiple(vllm_model, MAX_TRACE_TOKENS=64, SPARE_TOKENS=32),
        mock.patch.object(legacy, "ADVISED_MAX_MODEL_LEN", 512),
        support.loaded(tiny.DEMO_MODEL, max_model_len=None, enable_thinking=True) as model,
    ):
        assert room_of(model) == 96
        yield model


@pytest.fixture(scope="module")
def hf():
    return tiny.load(tiny.DEMO_MODEL, enable_thinking=True)


def room_of(model):
    return model.model.llm_engine.model_config.max_model_len


def test_what_the_last_release_cached_is_found_and_continued(model, hf, tmp_path):
    model.use_store(Store(Path(shutil.copy(RELEASED_CACHE, tmp_path))))
    for budget, missing in [(12, 0), (14, 4)]:
        instances = tiny.instances(tiny.demo_prompts(2), max_gen_toks=budget)
        assert tiny.tokens(model, instances) == tiny.tokens(hf, instances)
        assert model.tally.activity.generated_tokens == missing
    model.use_store(Store())


def test_a_log_likelihood_is_not_cut_to_the_room_that_vllm_began_with(model, hf):
    text = "1+" * (room_of(model) // 2 + 8)
    assert len(model.tokenizer.encode(text)) > room_of(model)
    requests = [Instance("loglikelihood", {}, (text, "20"), 0)]
    assert model.loglikelihood(requests)[0][0] == pytest.approx(hf.loglikelihood(requests)[0][0], abs=1e-3)


def test_a_job_that_needs_more_room_gets_it_or_is_refused_before_any_work(model, hf, caplog):
    instances = tiny.instances(tiny.demo_prompts(1), max_gen_toks=200)
    (request,) = model.compose(instances)
    needed = len(request.context) + 200
    with (
        mock.patch.object(vllm_model, "LLM", side_effect=ValueError("Too little memory.")),
        pytest.raises(R2TError, match=f"(?s)max_model_len={needed + 32}: Too little memory.*lower max_model_len"),
    ):
        tiny.tokens(model, instances)

    with caplog.at_level(logging.INFO, logger=vllm_model.__name__):
        (completion,) = tiny.complete(model, instances)
    assert len(request.context) + len(completion.tokens) > 96
    assert [completion.tokens] == tiny.tokens(hf, instances)
    assert room_of(model) == needed + 32
    assert f"max_model_len={needed + 32} spares that" in caplog.text
    record = model.get_model_info()["r2t"]
    assert (record["budget_shrunk"], record["context_length"]) == (0, 4096)
