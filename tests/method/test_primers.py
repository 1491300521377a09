"""The method's arguments, each against its definition, and the probe."""

import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch

from r2t_lmeval import R2TError, Rotation
from r2t_lmeval.method.primer import Method
from r2t_lmeval.method.spec import MethodSpec

pytestmark = pytest.mark.usefixtures("quick_harness")
PROMPTS = ["What is 2+2?", "Why?"]


def vectors(path, rotation, **arguments):
    model = tiny.load(path, rotation, **arguments)
    return np.stack([request.context.primer.vectors for request in model.compose(tiny.instances(PROMPTS))])


def test_scale_multiplies_the_vector_and_is_recorded(checkpoint):
    path, rotation = checkpoint("qwen3"), tiny.random_rotation()
    np.testing.assert_allclose(vectors(path, rotation, scale=-0.5), -0.5 * vectors(path, rotation), rtol=1e-6)
    assert tiny.load(path, rotation, scale=2).get_model_info()["r2t"]["scale"] == 2
    assert tiny.load(path).get_model_info()["r2t"]["scale"] is None


def test_scale_is_named_only_where_it_is_declared_and_where_it_is_applied():
    """So recipes, the cache key, the record and compare all get it from the spec."""
    package = tiny.ROOT / "r2t_lmeval"
    uses = ("spec.scale", '"scale"', "scale: Annotated")
    files = {path.name for path in package.rglob("*.py") if any(use in path.read_text() for use in uses)}
    assert files == {"spec.py", "primer.py"}


@pytest.mark.parametrize("family", ["qwen3", "gemma-e4b"])
@torch.no_grad()
def test_soft_is_the_rotated_vectors_next_token_distribution_as_embeddings(checkpoint, family):
    path, rotation = checkpoint(family), tiny.random_rotation()
    model = tiny.load(path).model
    logits = model.lm_head(torch.tensor(vectors(path, rotation)))
    if family == "gemma-e4b":
        logits = 30 * torch.tanh(logits / 30)
    expected = logits.softmax(-1) @ model.get_input_embeddings()(torch.arange(logits.shape[-1]))
    np.testing.assert_allclose(vectors(path, rotation, primer="soft"), expected, atol=1e-4)


@pytest.fixture
def rotation_seen(checkpoint, tmp_path):
    """Gives the held-out rotation that a user's function is handed."""
    (tmp_path / "spy.py").write_text("def spy(e_in, rotation):\n    raise LookupError(rotation)\n")

    def seen(rotation, **arguments):
        with pytest.raises(LookupError) as raised:
            vectors(checkpoint("qwen3"), rotation, primer=f"{tmp_path}/spy.py:spy", **arguments)
        return raised.value.args[0]

    return seen


def test_max_pairs_takes_a_seeded_subset_whatever_the_order_of_the_rows(rotation_seen):
    rotation = tiny.random_rotation()
    pairs = {tuple(row) for row in np.hstack([rotation.inputs, rotation.thinking])}

    def subset(rotation, seed):
        torch.manual_seed(seed)
        seen = rotation_seen(rotation, max_pairs=5)
        return {tuple(row) for row in np.hstack([seen.inputs, seen.thinking])}

    first = subset(rotation, 0)
    assert len(first & pairs) == 5
    assert first == subset(rotation.select(tuple(range(11, -1, -1))), 0) != subset(rotation, 1)


def test_shuffled_keeps_both_clouds_and_mismatches_every_pair():
    from r2t_lmeval.method.leave_out import Question
    from r2t_lmeval.method.primer import Priming

    # The corners of a simplex can be turned onto each other in any order, so the fit shows which was paired with which.
    rotation = Rotation.fit(np.eye(8)[:6], np.eye(8)[:6] + 3)
    priming = Priming(MethodSpec(primer="shuffled"), rotation)
    images = [priming.primer_for(Question("b", "q"), 0.5 * row, seed=0).vectors[0].argmax() for row in rotation.inputs]
    assert sorted(images) == list(range(6))
    assert all(image != row for row, image in enumerate(images))


@pytest.mark.parametrize("engine", ["paged", "generate"])
@torch.no_grad()
def test_a_users_function_fills_several_positions(checkpoint, tmp_path, engine):
    (tmp_path / "mine.py").write_text("def three(e_in, rotation):\n    return [e_in, rotation.apply(e_in), -e_in]\n")
    rotation = tiny.random_rotation()
    model = tiny.load(checkpoint("qwen3"), rotation, primer=f"{tmp_path}/mine.py:three", engine=engine, batch_size=2)
    tokenizer, embed = model.tokenizer, model.model.get_input_embeddings()
    for prompt, written in zip(PROMPTS, tiny.tokens(model, tiny.instances(PROMPTS, max_gen_toks=8)), strict=True):
        text = model.apply_chat_template([{"role": "user", "content": prompt}])
        before, opener, closer = (torch.tensor(tokenizer.encode(part)) for part in (text, "<think>\n", "\n</think>"))
        e_in = model.model.model(before[None])[0][0].mean(0)
        middle = torch.stack([e_in, torch.tensor(rotation.apply(e_in)).float(), -e_in])
        context = torch.cat([embed(before), embed(opener), middle, embed(closer)])[None]
        assert written == model.model.generate(inputs_embeds=context, max_new_tokens=8)[0].tolist()


@pytest.mark.parametrize("returned", ["None", "e_in[:3]", "e_in * float('nan')", "'text'", "[e_in] * 2000"])
def test_what_a_users_function_returns_is_checked(checkpoint, tmp_path, returned):
    (tmp_path / "mine.py").write_text(f"def bad(e_in, rotation):\n    return {returned}\n")
    with pytest.raises(R2TError, match=r"must return finite numbers, as \[64\]"):
        vectors(checkpoint("qwen3"), tiny.random_rotation(), primer=f"{tmp_path}/mine.py:bad")


@pytest.mark.parametrize("array", ["thinking_mean", "input_mean", "thinking[0]", "inputs[0]"])
def test_a_users_function_cannot_change_the_rotation_for_later_problems(checkpoint, tmp_path, array):
    (tmp_path / "mine.py").write_text(f"def add(e_in, rotation):\n v = rotation.{array}\n v += e_in\n return v\n")
    with pytest.raises(ValueError, match="read-only"):
        vectors(checkpoint("qwen3"), tiny.random_rotation(), primer=f"{tmp_path}/mine.py:add")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scale": "big"}, "scale='big' is not valid"),
        ({"scale": True}, "a number is needed"),
        ({"scale": float("inf")}, "finite"),
        ({"max_pairs": 1}, "greater than or equal to 2"),
        ({"hold_out": "problems"}, "Did you mean 'problem'"),
        ({"solver": "SVD"}, "Did you mean 'svd'"),
        ({"scael": 2}, "Did you mean 'scale'"),
        ({"chat_date": "tomorrow"}, "chat_date='tomorrow'"),
        ({"primer": "mine.py"}, "mine.py:NAME"),
        ({"primer": "absent.py:f"}, "does not exist"),
        ({"primer": f"{tiny.ROOT}/r2t_lmeval/digest.py:absent"}, "has no function absent"),
    ],
)
def test_a_bad_argument_names_its_cure(arguments, message):
    with pytest.raises(R2TError, match=message):
        Method.load(tiny.random_rotation(), **arguments)


def test_the_spec_loads_without_torch():
    code = "import sys, r2t_lmeval.method.spec; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def probed(model, rotation, prompts, *names, **arguments):
    methods = {name: Method.load(rotation, primer=name, **arguments) for name in names}
    return model.probe([], tiny.instances(prompts, temperature=0.6), methods)


@pytest.mark.parametrize("mode", ["base", "reasoning"])
def test_the_probe_finds_the_demo_model_fluent_and_sees_whether_it_thinks(mode):
    rotation = Rotation.load(tiny.DEMO_ROTATIONS[mode])
    findings = probed(tiny.load(tiny.DEMO_MODEL), rotation, tiny.demo_prompts(3), "rotated", "random", "soft", "empty")
    assert not any(finding.derailed for finding in findings.values())
    assert findings["rotated"].thinks == (mode == "reasoning")
    assert findings["empty"].norm is None


@torch.no_grad()
def test_the_probes_figures_equal_their_definitions(checkpoint):
    rotation = tiny.random_rotation()
    model = tiny.load(checkpoint("gemma-e4b"), rotation)
    (request,) = model.compose(tiny.instances(PROMPTS[:1]))
    context, continuation = request.context, [40, 41, 42]
    (reading,) = model.pipeline.engine.read([context], [continuation])
    position = len(context.prompt) + context.primer_index

    def splice(_module, arguments, named):
        named["inputs_embeds"][0, position] = torch.tensor(context.primer.vectors[0])

    with model.model.get_decoder().register_forward_pre_hook(splice, with_kwargs=True):
        output = model.model(torch.tensor([[*context.tokens, *continuation]]), output_hidden_states=True)
    chances = output.logits[0, -4:-1].log_softmax(-1)[range(3), continuation]
    norms = output.hidden_states[2][0].norm(dim=-1)
    expected = -chances.mean(), norms[position], norms[-3:].median()
    assert (reading.surprise, reading.norm, reading.token_norm) == pytest.approx(list(map(float, expected)), rel=1e-3)


@pytest.mark.parametrize(
    ("text", "surprise", "derailed"),
    [
        ("the " * 40, 7.0, True),
        (",.;:!?-()[]{}'\"/|*&^%$#@~`" * 2, 7.0, True),
        (".  .    .  :  : ,the the the", 7.0, True),
        ("", 7.0, True),
        ("'s it a a a a, you see", 7.0, True),
        ("Is it 0 0 0 0 or 1?", 7.0, False),
        ("Bananas, oddly enough, are the way to see this one through.", 7.0, False),
        ("0" * 40, 0.3, False),
    ],
)
def test_derailing_takes_both_surprise_and_broken_text(checkpoint, monkeypatch, text, surprise, derailed):
    from r2t_lmeval.engines.protocol import Completion, ProbeScore
    from r2t_lmeval.method import probe

    model = tiny.load(checkpoint("qwen3"))

    def write(_engine, requests):
        texts = [text if request.context.primer else "To solve this, we first add the numbers." for request in requests]
        written = [model.tokenizer.encode(each + model.tokenizer.eos_token)[: probe.TOKENS] for each in texts]
        return [Completion(ids, "", "", "length" if len(ids) == probe.TOKENS else "stop", False) for ids in written]

    monkeypatch.setattr(probe, "complete_all", write)
    model.pipeline.engine.read = lambda contexts, _: [ProbeScore(surprise if each.primer else 2.0) for each in contexts]
    assert probed(model, tiny.random_rotation(), PROMPTS, "rotated")["rotated"].derailed == derailed


def test_a_long_run_is_probed_and_a_short_one_is_not(monkeypatch):
    monkeypatch.setattr("r2t_lmeval.harness.primed_lm.LONG_RUN_TOKENS", 300)
    model = tiny.load(tiny.DEMO_MODEL, tiny.DEMO_ROTATIONS["base"])
    short, long = (tiny.evaluate(model, gen_kwargs={"max_gen_toks": 100}, limit=limit) for limit in (2, 3))
    assert short["config"]["r2t"]["probe"] is None
    assert long["config"]["r2t"]["probe"]["derailed"] is False
    assert len(long["samples"]["r2t_custom"]) == 3


@pytest.mark.slow
def test_the_probe_finds_smollm2_fluent(hub_model):
    model = tiny.load(hub_model(tiny.SMOLLM))
    inputs = tiny.embed(model, tiny.instances([f"Tell me about the number {n}." for n in range(6)]))
    questions = ["What is the capital of France?", "Ann has 3 apples and buys 4. How many has she?", "Name a colour."]
    for layout in ("closed", "open"):
        findings = probed(model, Rotation.fit(inputs, inputs[::-1]), questions, "rotated", "random", layout=layout)
        assert not any(finding.derailed for finding in findings.values()), findings
