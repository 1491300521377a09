"""`vllm-r2t` as lm-eval's users meet it, on the demo model. One engine serves all but the reference."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import vllm_support as support

# isort: split
import tiny
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.vllm_causallms import VLLM

from r2t_lmeval import R2TError
from r2t_lmeval.engines.cache import Store
from r2t_lmeval.engines.protocol import Context
from r2t_lmeval.engines.vllm import engine as vllm_engine
from r2t_lmeval.harness.vllm_model import shut_down
from r2t_lmeval.method.probe import run_probe

# So few pages that requests are preempted.
SMALL = {"max_model_len": 256, "num_gpu_blocks_override": 10}
PROMPTS = tiny.demo_prompts(4)
SAMPLED = {"do_sample": True, "temperature": 2.0, "top_k": 50, "top_p": 0.99, "max_gen_toks": 4}


@pytest.fixture(scope="module")
def stock_answers():
    """Those of `--model vllm`, which is shut down before ours starts."""
    stock = VLLM(tiny.DEMO_MODEL, enable_thinking=False, **support.ON_A_CPU | SMALL)
    answers = {"base": stock.generate_until(chats(stock)), "scores": stock.loglikelihood(scoring(stock))}
    answers["rolling"] = stock.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, (PROMPTS[0],), 0)])
    stock.enable_thinking, stock.think_end_token = True, "</think>"
    answers["reasoning"] = stock.generate_until(chats(stock)[:1])
    shut_down(stock.model)
    return answers


@pytest.fixture(scope="module")
def loaded(stock_answers):
    with support.loaded(tiny.DEMO_MODEL, **SMALL) as model:
        yield model


@pytest.fixture
def model(loaded):
    loaded.use_store(Store())
    yield support.configure(loaded, enable_thinking=False)
    assert not loaded.model.llm_engine.has_unfinished_requests()


@pytest.fixture(scope="module")
def hf():
    return tiny.load(tiny.DEMO_MODEL)


def rendered(model):
    return [model.apply_chat_template([{"role": "user", "content": prompt}]) for prompt in PROMPTS]


def chats(model):
    return tiny.instances(rendered(model), max_gen_toks=128, until=["}"], do_sample=False)


def scoring(model):
    return [Instance("loglikelihood", {}, (text, "\\boxed{20}"), 0) for text in rendered(model)]


def test_unprimed_it_equals_stock_vllm(model, stock_answers):
    assert model.generate_until(chats(model)) == stock_answers["base"]
    support.configure(model, enable_thinking=True)
    assert model.generate_until(chats(model)[:1]) == stock_answers["reasoning"]
    assert all("boxed" in answer for answer in stock_answers["base"] + stock_answers["reasoning"])


def test_log_likelihoods_are_stocks_unprimed_and_counted_so(model, stock_answers):
    support.configure(model, tiny.DEMO_ROTATIONS["base"])
    np.testing.assert_allclose(model.loglikelihood(scoring(model)), stock_answers["scores"], atol=1e-4)
    rolling = model.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, (PROMPTS[0],), 0)])
    np.testing.assert_allclose(rolling, stock_answers["rolling"], rtol=1e-5)
    record = model.get_model_info()["r2t"]
    assert (record["primed"], record["unprimed"]) == (0, len(PROMPTS) + 1)


def test_pairs_equal_those_of_hf_although_requests_are_preempted(model, hf):
    instances = tiny.instances(PROMPTS, max_gen_toks=128)
    ours, theirs = (
        tiny.complete(support.configure(each, enable_thinking=True), instances, pool=True) for each in (model, hf)
    )
    assert model.get_model_info()["r2t"]["set_aside"] > 0
    for mine, expected in zip(ours, theirs, strict=True):
        assert (mine.tokens, mine.trace, mine.answer) == (expected.tokens, expected.trace, expected.answer)
        np.testing.assert_allclose(mine.thinking_embedding, expected.thinking_embedding, atol=1e-4)
    np.testing.assert_allclose(tiny.embed(model, instances), tiny.embed(hf, instances), atol=1e-4)


def test_the_probe_reads_as_hf_does(model, hf):
    support.configure(hf, tiny.random_rotation(128))
    contexts = [request.context for request in hf.compose(tiny.instances(PROMPTS[:2]))]
    continuations = [[40, 50, 60], [70]]
    for ours, theirs in zip(*(each.pipeline.score(contexts, continuations) for each in (model, hf)), strict=True):
        assert ours.nll == pytest.approx(theirs.nll, abs=1e-4)
        likeliest = np.argsort(theirs.log_probs)[:, -100:]
        found, expected = (np.take_along_axis(each.log_probs, likeliest, axis=1) for each in (ours, theirs))
        np.testing.assert_allclose(found, expected, atol=0.02)
        np.testing.assert_allclose(np.exp(ours.log_probs.astype(float)).sum(axis=1), 1, atol=2e-3)


def test_the_probes_kl_is_that_of_hf_although_vllm_gives_only_the_likeliest_tokens(model, hf):
    results = []
    for each in (model, hf):
        support.configure(each, tiny.random_rotation(128), enable_thinking=False, layout="open")
        prompts = each.prompts(tiny.instances(PROMPTS[:1]))
        results.append(run_probe(each.pipeline, {"": each.builder}, prompts, seed=0)[""])
    ours, theirs = results
    assert theirs.kl > 0.01
    assert ours.kl == pytest.approx(theirs.kl, rel=0.02)
    assert (ours.first_words, ours.derailed, ours.sink) == (theirs.first_words, theirs.derailed, None)


def test_the_probe_reads_what_fits_of_a_continuation_at_the_end_of_the_context(model):
    contexts = [Context((40,) * length) for length in (250, 252)]
    assert [len(score.log_probs) for score in model.pipeline.score(contexts, [[50] * 6] * 2)] == [3, 3]


@pytest.mark.parametrize("extra", [{}, {"repetition_penalty": 50.0}])
def test_a_raised_budget_generates_only_the_missing_tokens_and_a_lowered_one_none(model, hf, tmp_path, extra):
    model.use_store(Store(tmp_path / "cache_rank0.db"))
    support.configure(hf, tiny.DEMO_ROTATIONS["reasoning"], layout="open")
    for budget, missing in [(5, 5), (9, 4), (7, 0)]:
        support.configure(model, tiny.DEMO_ROTATIONS["reasoning"], layout="open")
        instances = tiny.instances(PROMPTS[:1], max_gen_toks=budget, **extra)
        assert tiny.tokens(model, instances) == tiny.tokens(hf, instances)
        assert model.tally.activity.counters.tokens == model.get_model_info()["r2t"]["generated_tokens"] == missing


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_written_tokens_are_penalised_as_generated_ones(model, penalty):
    (network,) = model.model.apply_model(lambda network: network)
    compute_logits = network.compute_logits
    support.configure(model, enable_thinking=True)
    (request,) = model.compose(tiny.instances(PROMPTS[:1], max_gen_toks=8, **{penalty: 2.0}))
    with mock.patch.object(
        network, "compute_logits", lambda states: compute_logits(states) / 20
    ):  # So that it decides.
        whole, plain = support.complete(model, [request, replace(request, extras={})])
        (continued,) = support.complete(model, [replace(request, written=tuple(whole.tokens[:4]))])
    assert continued.tokens == whole.tokens != plain.tokens


def test_written_tokens_count_towards_min_new_tokens(model):
    (request,) = model.compose(tiny.instances(PROMPTS[:1], max_gen_toks=9))
    *answer, end = support.complete(model, [request])[0].tokens
    continued = [replace(request, written=tuple(answer), extras={"min_new_tokens": len(answer) + n}) for n in (0, 1)]
    assert [each.tokens[len(answer)] == end for each in support.complete(model, continued)] == [True, False]


def test_a_continued_sample_is_repeatable_and_has_a_seed_of_its_own(model):
    (request,) = model.compose(tiny.instances(["?"], **SAMPLED))
    stages = [replace(request, written=(40,) * count) for count in range(3)]
    assert len({vllm_engine.generation_parameters(each).seed for each in stages}) == 3
    first, again = (support.complete(model, stages[2:])[0].tokens for _ in range(2))
    assert first == again
    assert first[:2] == [40, 40]


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(model):
    instances = tiny.instances(["?", "!"], repeats=3, **SAMPLED)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        together, alone = tiny.tokens(model, instances), tiny.tokens(model, instances[3:])
        torch.manual_seed(2)
        reseeded = tiny.tokens(model, instances[3:])
    assert together[3:] == alone != reseeded
    assert len(set(map(tuple, together))) > 2


def test_generation_arguments_apply_as_in_hf(model, hf):
    support.configure(hf, enable_thinking=False)
    (usual,) = tiny.tokens(model, tiny.instances(PROMPTS[:1], max_gen_toks=12))
    for extra in ({"suppress_tokens": usual[:1]}, {"min_new_tokens": 12}, {"repetition_penalty": 50.0}):
        instances = tiny.instances(PROMPTS[:1], max_gen_toks=12, **extra)
        assert tiny.tokens(model, instances) == tiny.tokens(hf, instances) != [usual], extra
    (request,) = model.compose(tiny.instances(PROMPTS[:1], presence_penalty=1.5))
    assert vllm_engine.generation_parameters(request).presence_penalty == 1.5


@pytest.mark.parametrize(
    ("generation", "cause"),
    [
        ({"num_beams": 2}, "does not have the generation argument num_beams"),
        ({"temperature": 2.5}, "temperatures from"),
        ({"temperature": 0.001}, "temperatures from"),
        ({"presence_penalty": 9}, "presence_penalty"),
    ],
)
def test_what_vllm_cannot_do_is_refused_before_any_generation(model, generation, cause):
    instances = tiny.instances(PROMPTS[:1]) + tiny.instances(PROMPTS[:1], task="other", **generation)
    with mock.patch.object(model.model.llm_engine, "add_request") as add, pytest.raises(R2TError, match=cause):
        tiny.tokens(model, instances)
    add.assert_not_called()


def test_completions_are_saved_as_they_finish_and_apart_from_those_of_hf(model, hf, tmp_path):
    quick, slow = (tiny.instances([f"{budget}?"], max_gen_toks=budget, min_new_tokens=budget) for budget in (1, 6))
    for each in (model, support.configure(hf, enable_thinking=False)):
        each.use_store(Store(tmp_path / "cache_rank0.db"))
    tiny.tokens(hf, quick + slow)
    hf.use_store(Store())
    step, steps = model.model.llm_engine.step, iter(range(4))

    def interrupted_step():
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return step()

    with mock.patch.object(model.model.llm_engine, "step", interrupted_step), pytest.raises(KeyboardInterrupt):
        tiny.tokens(model, quick + slow)
    assert model.tally.counts["cached"] == 0
    assert [len(tokens) for tokens in tiny.tokens(model, quick + slow)] == [1, 6]
    assert model.tally.counts["cached"] == 1


def test_only_a_few_steps_of_prompts_wait_in_vllms_queue(model):
    engine, in_flight = model.model.llm_engine, []
    step = engine.step
    with mock.patch.object(engine, "step", lambda: in_flight.append(engine.get_num_unfinished_requests()) or step()):
        assert len(tiny.embed(model, tiny.instances(tiny.demo_prompts(16)))) == 16
    assert 1 < max(in_flight) < 10


@pytest.mark.parametrize(
    "fault",
    [
        lambda context: replace(context, primer=None),
        lambda context: replace(context, primer_index=-1),
        lambda context: replace(context, primer=replace(context.primer, vectors=11 * context.primer.vectors)),
    ],
    ids=["lost", "misplaced", "rescaled"],
)
def test_the_start_up_check_stops_a_vector_that_does_not_arrive(model, fault):
    build = vllm_engine.build_input

    def faulty_build(renderer, context):
        return build(renderer, fault(context) if context.primer else context)

    with mock.patch.object(vllm_engine, "build_input", faulty_build), pytest.raises(R2TError, match="does not pass"):
        model.pipeline.engine.self_check()


def test_the_start_up_check_stops_pooling_that_misses_positions(model):
    for_pooling = vllm_engine.pooling_parameters

    def through_the_prefix_cache(span):
        settings = for_pooling(span)
        settings.skip_reading_prefix_cache = False
        return settings

    with (
        mock.patch.object(vllm_engine, "pooling_parameters", through_the_prefix_cache),
        pytest.raises(R2TError, match=r"hidden states of \d+ of \d+ positions"),
    ):
        model.pipeline.engine.self_check()


def test_a_final_norm_that_a_family_leaves_to_its_logits_is_applied(model):
    instances = tiny.instances(PROMPTS[:1])
    (network,) = model.model.apply_model(lambda network: network)
    compute_logits, plain = network.compute_logits, tiny.embed(model, instances)
    with mock.patch.object(network, "compute_logits", lambda states: compute_logits(2 * states)):
        np.testing.assert_allclose(tiny.embed(model, instances), 2 * plain, atol=1e-5)


def test_logits_that_overflow_in_float16_stop_the_run(model):
    (network,) = model.model.apply_model(lambda network: network)
    compute_logits = network.compute_logits
    with (
        mock.patch.object(model.pipeline.model, "compute_dtype", "float16"),
        mock.patch.object(network, "compute_logits", lambda states: compute_logits(states) + torch.inf),
        pytest.raises(R2TError, match="logits are not finite"),
    ):
        tiny.tokens(model, tiny.instances(PROMPTS[:1]))


def test_a_rotation_for_other_weights_is_refused_before_vllm_starts(tmp_path):
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tiny.DEMO_MODEL)
    tuned.model.layers[1].mlp.up_proj.weight.data *= 2
    tuned.save_pretrained(tmp_path)
    with (
        mock.patch.object(VLLM, "__init__", side_effect=AssertionError("It started.")),
        pytest.raises(R2TError, match="fitted on a different model"),
        support.loaded(tmp_path, tiny.DEMO_ROTATIONS["base"]),
    ):
        pass
