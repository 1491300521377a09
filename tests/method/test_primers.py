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


def test_a_new_argument_is_no_treatment_until_it_is_given():
    class Extended(MethodSpec):
        shift: float = 0.0

    assert (Extended().treatment(), Extended().record()["shift"]) == ({}, None)
    assert Extended(shift=1).treatment() == {"shift": 1}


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
    priming = Priming(Method(MethodSpec(primer="shuffled"), rotation))
    images = [
        priming.primer_for(Question.of("b", "q"), 0.5 * row, seed=0).vectors[0].argmax() for row in rotation.inputs
    ]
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
