"""A problem is never primed with its own row, nor a benchmark with its own rows."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import r2t_lmeval
from r2t_lmeval import R2TError, Rotation
from r2t_lmeval.method.leave_out import LeaveOut, Question
from r2t_lmeval.method.rotation import Provenance, Source

pytestmark = pytest.mark.usefixtures("quick_harness")
SUMS = [json.loads(line) for line in Path(tiny.DEMO_PROBLEMS["sums"]).read_text().splitlines()]


def rows_of(rotation, tmp_path, problems, **arguments):
    """How many rows a run on `problems` used and left out."""
    (tmp_path / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in problems))
    results = tiny.evaluate(
        tiny.load(tiny.DEMO_MODEL, rotation, **arguments),
        metadata={"problems": str(tmp_path / "problems.jsonl")},
        gen_kwargs={"max_gen_toks": 1},
    )
    record = results["config"]["r2t"]["tasks"]["r2t_custom"]
    return record["rows_used"], record["rows_left_out"]


def fitted(texts, tried, *, format_1=False):
    """A rotation on the first `tried` problems of a benchmark of `texts`, and on 5 of another."""
    questions = [Question.of("whole", text) for text in texts]
    origins = [each.origin for each in [*questions[:tried], *(Question.of("other", f"Other {n}") for n in range(5))]]
    sources = [Source("whole", "whole", tried, tried, [question.origin.wording for question in questions])]
    if format_1:
        origins = [dataclasses.replace(origin, wording="") for origin in origins]
        sources = [dataclasses.replace(source, wordings=[]) for source in sources]
    provenance = Provenance("m", {}, "m", "base", "<think>", "</think>", "", sources, origins)
    pairs = np.random.default_rng(0).standard_normal((2, len(origins), 8))
    return Rotation.fit(*pairs, provenance=provenance)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_rotation_without_provenance_knows_a_row_by_its_e_in(dtype):
    prompts = tiny.demo_prompts(20)
    inputs = tiny.embed(tiny.load(tiny.DEMO_MODEL, enable_thinking=False), tiny.instances(prompts))
    thinking = np.random.default_rng(0).standard_normal(inputs.shape)
    model = tiny.load(
        tiny.DEMO_MODEL, Rotation.fit(inputs, thinking), enable_thinking=False, primer="mean", dtype=dtype
    )
    for row, request in enumerate(model.compose(tiny.instances(prompts))):
        np.testing.assert_allclose(request.context.primer.vectors[0], np.delete(thinking, row, 0).mean(0), atol=1e-6)
    unseen = model.compose(tiny.instances(tiny.demo_prompts(40)[20:]))
    assert {request.context.primer.rows_used for request in unseen} == {20}


def test_the_python_call_leaves_out_a_prompts_own_row(tmp_path):
    loaded, prompts = tiny.load(tiny.DEMO_MODEL, enable_thinking=False), tiny.demo_prompts(4)
    rotation = Rotation.fit(tiny.embed(loaded, tiny.instances(prompts)), np.arange(4.0)[:, None] * np.ones(128))
    (tmp_path / "spy.py").write_text("def rows(e_in, rotation):\n    raise LookupError(*rotation.thinking[:, 0])\n")
    with pytest.raises(LookupError) as seen:
        options = {"primer": f"{tmp_path}/spy.py:rows", "enable_thinking": False}
        r2t_lmeval.generate(loaded.model, loaded.tokenizer, prompts[2], rotation, **options)
    assert seen.value.args == (0, 1, 3)


@pytest.mark.parametrize(
    ("edit", "part"),
    [(lambda text: f"{text}.", slice(None)), (lambda text: f"{text.upper()} !", slice(None)), (str, slice(5, 9))],
)
def test_an_edited_copy_or_a_part_of_a_fitted_file_is_that_benchmark(tmp_path, edit, part):
    rotation = Rotation.load(tiny.DEMO_ROTATIONS["base"])
    problems = [row | {"problem": edit(row["problem"])} for row in SUMS[part]]
    assert rows_of(rotation, tmp_path, problems) == (len(rotation.inputs) - 30, 30)


def test_hold_out_problem_leaves_out_one_row(tmp_path):
    rotation = Rotation.load(tiny.DEMO_ROTATIONS["base"])
    assert rows_of(rotation, tmp_path, SUMS, hold_out="problem") == (len(rotation.inputs) - 1, 1)


@pytest.mark.parametrize(
    ("format_1", "texts", "is_recognised"),
    [
        (False, [f"Problem {n}" for n in range(500, 520)], True),  # None of these is a row.
        (False, [f"Problem {n}" for n in range(500, 505)] + [f"New {n}" for n in range(15)], True),
        (False, ["Problem 1"] + [f"New {n}" for n in range(15)], False),
        (True, [f"Problem {n}." for n in range(8, 100)], True),
        (True, [f"New {n}" for n in range(15)], False),
    ],
)
def test_a_part_is_known_by_the_problems_that_were_not_tried_too(format_1, texts, is_recognised):
    leave_out = LeaveOut(fitted([f"Problem {n}" for n in range(1000)], 10, format_1=format_1), "benchmark")
    questions = [Question.of("part", text) for text in texts]
    leave_out.recognise(questions)
    assert len(leave_out.rows_left([questions[-1]])) == (5 if is_recognised else 15)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.text("abcXYZ", min_size=1, max_size=5), min_size=1, max_size=6), st.randoms(use_true_random=False))
def test_case_spacing_and_punctuation_never_hide_a_row(words, random):
    retyped = "".join(word.swapcase() + random.choice([" ", ", ", "\n", ". ", "? ", "\u2019 "]) for word in words)
    leave_out = LeaveOut(fitted([" ".join(words), "1"], 2), "problem")
    assert 0 not in leave_out.rows_left([Question.of("new", retyped)])


def test_what_the_loader_takes_for_one_problem_is_left_out_as_one(tmp_path):
    from r2t_lmeval.scoring.benchmarks import get_benchmark

    def doc(question, options):
        row = {"problem": question, "options": options, "answer": "red"}
        (tmp_path / "one.jsonl").write_text(json.dumps(row))
        return get_benchmark("custom", str(tmp_path / "one.jsonl")).load()[0]

    orders = [["red", "blue", "green"], ["blue", "green", "red"], ["green", "red", "blue"]]
    for order in orders:
        leave_out = LeaveOut(fitted([doc("Which is warm?", order), "1"], 2), "problem")
        for other in orders:
            assert leave_out.rows_of([Question.of("new", doc("Which  is warm?", other))]) == {0}


def test_inspect_holds_out_what_a_run_would(capsys, tmp_path):
    from r2t_lmeval.cli import main

    shouted = Question.of("other", "PROBLEM 3!").origin  # A copy of a row of `whole`.
    rotation = fitted([f"Problem {n}" for n in range(10)], 10)
    origins = [*rotation.provenance.origins[:14], shouted]
    provenance = dataclasses.replace(rotation.provenance, origins=origins)
    Rotation.fit(rotation.inputs, rotation.thinking, provenance=provenance).save(tmp_path / "r")
    assert main(["inspect", str(tmp_path / "r"), "--json"]) == 0
    measured = json.loads(capsys.readouterr().out)["benchmarks"][0]["mean_only"]["mse"]
    assert measured == pytest.approx(np.mean((rotation.thinking[10:14].mean(0) - rotation.thinking[:10]) ** 2))


def test_signs_and_decimal_points_still_tell_problems_apart():
    texts = ["Compute 2+3", "Compute 2-3", "Compute 23", "Compute 2.3"]
    assert len({Question.of("", text).origin.wording for text in texts}) == 4


@pytest.mark.slow
def test_a_fine_tune_is_refused_when_it_is_quantised_too(tmp_path):
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tiny.DEMO_MODEL)
    with torch.no_grad():
        tuned.model.layers[2].mlp.up_proj.weight *= 1.02  # As a merged adapter: embeddings and norms stay.
    tuned.save_pretrained(tmp_path / "tuned")
    arguments = {"quantize": "nf4", "tokenizer": tiny.DEMO_MODEL}
    rotation = Rotation.load(tiny.DEMO_ROTATIONS["base"])
    quantised = tiny.load(tiny.DEMO_MODEL, rotation, **arguments)
    with pytest.raises(R2TError, match="different model"):
        tiny.load(str(tmp_path / "tuned"), rotation, **arguments)

    # Fitted on the quantised model, it serves the original and not the fine-tune.
    provenance = dataclasses.replace(rotation.provenance, weights=quantised.pipeline.model.fingerprint)
    on_quantised = dataclasses.replace(rotation, provenance=provenance)
    assert tiny.load(tiny.DEMO_MODEL, on_quantised).method.rotation
    with pytest.raises(R2TError, match="different model"):
        tiny.load(str(tmp_path / "tuned"), on_quantised, tokenizer=tiny.DEMO_MODEL)

    # Saved quantised, it no longer shows what it was made from.
    quantised.model.save_pretrained(tmp_path / "saved")
    with pytest.raises(R2TError, match="quantisation hides"):
        tiny.load(str(tmp_path / "saved"), rotation, tokenizer=tiny.DEMO_MODEL)
    assert tiny.load(str(tmp_path / "saved"), on_quantised, tokenizer=tiny.DEMO_MODEL).method.rotation
