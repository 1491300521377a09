"""The probe: its measures against their definitions, and its verdicts."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from r2t_lmeval import Rotation
from r2t_lmeval.engines.cache import Store
from r2t_lmeval.engines.protocol import Completion
from r2t_lmeval.method import probe
from r2t_lmeval.method.pipeline import Pipeline
from r2t_lmeval.method.primer import Method

pytestmark = pytest.mark.usefixtures("quick_harness")
PROMPTS = ["What is 2+2?", "Why?", "How?", "When?"]
FLUENT = "To solve this, we first add the numbers."


def probed(model, rotation, prompts, *names, temperature=0.6, **arguments):
    methods = {name: Method.load(rotation, primer=name, **arguments) for name in names}
    return model.probe([], tiny.instances(prompts, temperature=temperature), methods)


@pytest.mark.parametrize("mode", ["base", "reasoning"])
@pytest.mark.parametrize("kind", ["sums", "digits", "balances"])
def test_the_demo_model_raises_no_alarm_and_is_seen_to_think_or_not(mode, kind):
    rotation, prompts = Rotation.load(tiny.DEMO_ROTATIONS[mode]), tiny.demo_prompts(4, kind)
    findings = probed(tiny.load(tiny.DEMO_MODEL), rotation, prompts, "rotated", "random", "soft", "empty")
    assert not any(finding.warning() for finding in findings.values()), findings
    assert findings["rotated"].thinks == (mode == "reasoning")
    assert findings["empty"].norm is None


@pytest.mark.parametrize("family", ["qwen3", "gemma-e4b"])
@torch.no_grad()
def test_the_figures_equal_their_definitions(checkpoint, family):
    rotation = tiny.random_rotation()
    model = tiny.load(checkpoint(family), rotation)
    (answer,) = tiny.tokens(tiny.load(checkpoint(family)), tiny.instances(PROMPTS[:1], max_gen_toks=64))
    (request,) = model.compose(tiny.instances(PROMPTS[:1]))
    context = request.context
    position, ids = len(context.prompt) + context.primer_index, torch.tensor([[*context.tokens, *answer]])

    def splice(_module, _inputs, embeddings):
        if embeddings.ndim == 3:
            embeddings[0, position] = torch.tensor(context.primer.vectors[0])

    with model.model.get_input_embeddings().register_forward_hook(splice):
        output = model.model(ids, output_hidden_states=True)
    ids[0, position] = model.tokenizer.encode("\n", add_special_tokens=False)[0]
    primed, newline = (each.logits[0, -len(answer) - 1 : -1].log_softmax(-1) for each in (output, model.model(ids)))
    early, later = (output.hidden_states[min(layer, len(output.hidden_states) - 2)][0] for layer in (2, 3))
    expected = [
        -primed[range(len(answer)), answer].mean(),
        (newline.exp() * (newline - primed)).sum(-1).mean(),
        early[position].norm(),
        torch.cosine_similarity(later[position], later[0], dim=0),
    ]
    found = probed(model, rotation, PROMPTS[:1], "rotated", temperature=0)["rotated"]
    assert [found.surprise, found.kl, found.norm, found.sink] == pytest.approx(list(map(float, expected)), abs=5e-3)


def with_texts(model, monkeypatch, primed, unprimed=FLUENT):
    """Lets the model write these texts, whose likelihoods are all as usual."""

    def complete(_pipeline, _builder, requests):
        texts = iter(primed)
        written = {each: next(texts) if each.context.primer else unprimed for each in requests}
        ids = {each: model.tokenizer.encode(text + model.tokenizer.eos_token) for each, text in written.items()}
        return {each: Completion(ids[each][: each.rules.budget], "", "", "length", False) for each in requests}

    def score(pipeline, *arguments, score=Pipeline.score):
        return [replace(each, nll=0.3, log_probs=np.zeros((1, 1)), sink=0.0) for each in score(pipeline, *arguments)]

    monkeypatch.setattr(Pipeline, "complete", complete)
    monkeypatch.setattr(Pipeline, "score", score)
    return probed(model, tiny.random_rotation(), PROMPTS, "rotated")["rotated"]


@pytest.mark.parametrize(
    ("text", "derailed"),
    [
        ("the " * 40, True),
        (",.;:!?-()[]{}'\"/|*&^%$#@~`" * 2, True),
        (".  .    .  :  : ,the the the", True),
        ("", True),
        ("\n</think>\n\n", True),
        ("<think>\n\n</think>", True),
        ("<|im_start|>", True),
        ("+3" * 20, True),
        ("'s it a a a a, you see", True),
        ("Is it 0 0 0 0 or 1?", False),
        ("Bananas, oddly enough, are the way to see this one through.", False),
    ],
)
def test_silence_and_loops_are_derailing_unless_the_unprimed_model_has_them(checkpoint, monkeypatch, text, derailed):
    model = tiny.load(checkpoint("qwen3"))
    with monkeypatch.context() as patch:
        assert with_texts(model, patch, [text] * 4).derailed == derailed
    assert not with_texts(model, monkeypatch, [text] * 4, unprimed=text).warning()


def test_one_broken_problem_is_a_warning_and_is_shown_first(checkpoint, monkeypatch):
    found = with_texts(tiny.load(checkpoint("qwen3")), monkeypatch, [FLUENT, FLUENT, "+3" * 20, FLUENT])
    assert (found.derailed, found.disturbed, found.first_words[0][:4]) == (False, True, "+3+3")


def test_one_modes_saved_result_is_not_given_for_the_other(checkpoint, tmp_path):
    """With a hybrid template, a primer that needs no fit gives both modes the same context."""
    fresh, cached = tiny.load(checkpoint("qwen3")), tiny.load(checkpoint("qwen3"))
    cached.use_store(Store.for_rank(tmp_path / "cache", 0))
    for thinking in (False, True):
        found = [probed(model, None, PROMPTS[:1], "empty", enable_thinking=thinking) for model in (fresh, cached)]
        assert found[0] == found[1]


@torch.no_grad()
def test_a_sink_is_named_with_the_smallest_power_of_two_that_removes_it(checkpoint):
    model = tiny.load(checkpoint("qwen3"))
    outliers = [3, 11, 30]
    model.model.get_input_embeddings().weight[model.tokenizer.convert_tokens_to_ids("<|im_start|>"), outliers] = 500
    model.pipeline.refresh()
    inputs, thinking = np.random.default_rng(0).standard_normal((2, 12, tiny.WIDTH))
    thinking[:, outliers] += 400
    rotation = Rotation.fit(inputs, thinking)
    found = probed(model, rotation, PROMPTS, "rotated")["rotated"]
    assert found.sink > 0.9
    assert "attention sink. drop_outliers=4 removes" in found.warning()
    sinks = [probed(model, rotation, PROMPTS, "rotated", drop_outliers=count)["rotated"].sink for count in (2, 4)]
    assert sinks[0] > probe.NO_SINK > sinks[1]


def test_a_long_run_is_probed_and_a_short_one_is_not(monkeypatch):
    monkeypatch.setattr("r2t_lmeval.harness.primed_lm.LONG_RUN_TOKENS", 300)
    model = tiny.load(tiny.DEMO_MODEL, tiny.DEMO_ROTATIONS["base"])
    short, long = (tiny.evaluate(model, gen_kwargs={"max_gen_toks": 100}, limit=limit) for limit in (2, 3))
    assert short["config"]["r2t"]["probe"] is None
    assert long["config"]["r2t"]["probe"]["derailed"] is False
    assert long["config"]["r2t"]["generated_tokens"] == sum(each["tokens"] for each in long["samples"]["r2t_custom"])


@pytest.mark.slow
def test_smollm2_stays_fluent_in_an_open_block(hub_model):
    model = tiny.load(hub_model(tiny.SMOLLM))
    inputs = tiny.embed(model, tiny.instances([f"Tell me about the number {n}." for n in range(6)]))
    questions = ["What is the capital of France?", "Ann has 3 apples and buys 4. How many has she?", "Name a colour."]
    findings = probed(model, Rotation.fit(inputs, inputs[::-1]), questions, "rotated", "random", layout="open")
    assert not any(finding.derailed for finding in findings.values()), findings
