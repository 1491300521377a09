import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers

from r2t_lmeval import Rotation
from r2t_lmeval.cli import main
from r2t_lmeval.method.leave_out import Question

SUMS, DIGITS = tiny.DEMO_PROBLEMS["sums"], tiny.DEMO_PROBLEMS["digits"]


@pytest.fixture
def fit(tmp_path, monkeypatch, capsys):
    """Runs `r2t fit` on the demo model. Gives the rotation or None, and all that it printed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(*arguments, output="r.safetensors", model=tiny.DEMO_MODEL):
        fixed = ["--model", model, "--output", tmp_path / output, "--device", "cpu", "--gen_kwargs", "max_gen_toks=100"]
        status = main(["fit", *map(str, [*fixed, *arguments])])
        return None if status else Rotation.load(tmp_path / output), "".join(capsys.readouterr())

    return run


@torch.no_grad()
def test_a_base_fit_on_two_checkpoints_equals_equations_1_and_2(fit, tmp_path):
    base_folder = shutil.copytree(tiny.DEMO_MODEL, tmp_path / "base")
    reasoner, base = (transformers.AutoModelForCausalLM.from_pretrained(tiny.DEMO_MODEL) for _ in range(2))
    base.model.norm.weight *= 1.5
    base.save_pretrained(base_folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_folder)
    arguments = ["--reasoning-model", tiny.DEMO_MODEL, "--mode", "base", "--problems", SUMS, "--limit", 4]
    rotation, _ = fit(*arguments, "--gen_kwargs", "do_sample=false", model=base_folder)
    for prompt, e_in, e_th in zip(tiny.demo_prompts(4), rotation.inputs, rotation.thinking, strict=True):
        text = f"<|im_start|>system\n/%s<|im_end|>\n<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
        direct, thinking = (tokenizer(text % mode, return_tensors="pt").input_ids for mode in ("no_think", "think"))
        whole = reasoner.generate(thinking, max_new_tokens=100)
        closer = whole[0].tolist().index(tokenizer.convert_tokens_to_ids("</think>"))
        np.testing.assert_allclose(e_in, base.model(direct)[0][0].mean(0), atol=1e-4)
        np.testing.assert_allclose(
            e_th, reasoner.model(whole)[0][0, thinking.shape[1] + 2 : closer - 1].mean(0), atol=1e-4
        )
    assert (rotation.provenance.model, rotation.provenance.reasoning_model) == (str(base_folder), tiny.DEMO_MODEL)
    assert tiny.load(str(base_folder), rotation).builder.thinking is False


def test_thirty_seeded_problems_per_task_and_no_problem_text_in_the_file(fit, tmp_path):
    first, printed = fit("--problems", SUMS, DIGITS)
    reseeded, _ = fit("--problems", SUMS, DIGITS, "--seed", 1, output="other")
    assert [source.tried for source in first.provenance.sources] == [30, 30]
    assert f"sums: {first.provenance.sources[0].kept} of 30" in printed
    assert first.provenance.origins != reseeded.provenance.origins
    assert b"Compute" not in (tmp_path / "r.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("traces", "kept"), [("correct", [0, 2, 4]), ("wrong", [1, 3, 5]), ("all", [0, 1, 2, 3, 4, 5])]
)
def test_only_the_traces_that_are_asked_for_are_kept(fit, tmp_path, traces, kept):
    rows = [json.loads(line) for line in Path(SUMS).read_text().splitlines()[:6]]
    lines = [f"{row['problem']};{row['answer'] + index % 2}" for index, row in enumerate(rows)]
    (tmp_path / "mine.csv").write_text("\n".join(["Problem;Answer", *lines]))
    rotation, printed = fit("--problems", tmp_path / "mine.csv", *(["--traces", traces] if traces != "correct" else []))
    assert [origin.problem for origin in rotation.provenance.origins] == [
        Question.of("", rows[index]).origin.problem for index in kept
    ]
    assert f"mine: {len(kept)} of 6" in printed
    assert rotation.provenance.traces == traces
    assert "with hold_out=problem\nPrimer" in printed.partition("Saved")[2]
    other_traces = "all" if traces == "wrong" else "wrong"
    assert "is not this fit's rotation" in fit("--problems", tmp_path / "mine.csv", "--traces", other_traces)[1]


def test_two_pairs_are_saved_though_they_are_too_few_to_probe(fit):
    rotation, printed = fit("--problems", SUMS, "--limit", 2)
    assert len(rotation.inputs) == 2
    assert "could not be probed" in printed


def test_traces_in_other_delimiters_are_refused_with_a_cure_that_works(fit, checkpoint, tmp_path):
    (tmp_path / "p.csv").write_text("problem,answer\n" + "".join(f"Problem {n}?,7\n" for n in range(12)))
    arguments, model = ["--problems", tmp_path / "p.csv"], checkpoint("qwen3")
    other = "<thought>Hm.</thought>\\boxed{7}"
    with tiny.scripted(lambda prompt, delimiters: other):
        rotation, printed = fit(*arguments, model=model)
        assert rotation is None
        assert "think_open='<thought>' and think_close='</thought>'" in printed
        rotation, _ = fit(*arguments, "--model_args", "think_open=<thought>,think_close=</thought>", model=model)
    assert (rotation.provenance.think_open, len(rotation.inputs)) == ("<thought>", 12)

    with tiny.scripted(lambda prompt, usual: other if "Problem 3?" in prompt else tiny.right_answer(prompt, usual)):
        rotation, _ = fit(*arguments, "--seed", 5, model=model, output="stray")
    assert (rotation.provenance.think_open, len(rotation.inputs)) == ("<think>\n", 11)


def test_a_stock_task_is_graded_by_its_own_metric(fit, tmp_path):
    from tiny import write_task

    rows = [{"question": prompt, "answer": "x"} for prompt in tiny.demo_prompts(5)]
    for row, line in zip(rows[:3], Path(SUMS).read_text().splitlines(), strict=False):
        row["answer"] = f"\\boxed{{{json.loads(line)['answer']}}}"
    write_task(tmp_path / "tasks", "mine", rows, generation_kwargs={"until": ["\n"]})
    rotation, _ = fit("--tasks", "mine", "--include_path", tmp_path / "tasks")
    assert [origin.benchmark for origin in rotation.provenance.origins] == ["mine"] * 3


def test_a_stopped_fit_continues_and_a_finished_one_generates_nothing(fit, monkeypatch):
    from r2t_lmeval.method.pipeline import Progress

    finish, finished = Progress.finish, []

    def count(progress, *arguments):
        finish(progress, *arguments)
        if progress.title == "Probing":
            return
        finished.append(arguments)
        if len(finished) == 12:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "finish", count)
    stopped, printed = fit("--problems", SUMS)
    assert stopped is None
    assert "again to continue" in printed
    resumed, again = fit("--problems", SUMS)[0], fit("--problems", SUMS)[0]
    assert len(finished) == 30
    assert resumed.digest == again.digest


def test_another_rotation_is_replaced_only_when_asked(fit, monkeypatch):
    first, _ = fit("--problems", SUMS, "--limit", 3)
    with monkeypatch.context() as patch:
        patch.delattr("r2t_lmeval.engines.auto.AutoEngine.complete")
        assert "--overwrite" in fit("--problems", DIGITS, "--limit", 3)[1]
    assert fit("--problems", DIGITS, "--limit", 3, "--overwrite")[0].digest != first.digest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--problems", SUMS, "--gen_kwargs", "max_gen_toks=5"], "Too few correct traces to fit a rotation: 0 of 30"),
        ([], "--tasks"),
        pytest.param(["--tasks", "r2t_aime2025"], "Did you mean 'r2t_aime25'", marks=pytest.mark.slow),
        (["--problems", SUMS, "--reasoning-model", "other"], "--mode base"),
        (["--problems", SUMS, "--model_args", "dtpye=float32"], "Did you mean 'dtype'"),
        (["--problems", SUMS, SUMS], "twice"),
    ],
)
def test_a_fit_that_cannot_work_says_why_and_writes_nothing(fit, tmp_path, arguments, message):
    rotation, printed = fit(*arguments)
    assert rotation is None
    assert message in printed.splitlines()[-1]
    assert not (tmp_path / "r.safetensors").exists()


@pytest.mark.slow
def test_two_processes_fit_the_same_rotation_as_one(fit, tmp_path):
    arguments = ["--problems", SUMS, DIGITS, "--limit", 5, "--gen_kwargs", "max_gen_toks=100"]
    alone, _ = fit(*arguments)
    files = ["--output", tmp_path / "two", "--use_cache", tmp_path / "two-cache"]
    tiny.launch_twice("r2t_lmeval", "fit", "--model", tiny.DEMO_MODEL, *arguments, *files)
    together = Rotation.load(tmp_path / "two")
    assert together.provenance.origins == alone.provenance.origins
    np.testing.assert_allclose(together.thinking, alone.thinking, atol=1e-4)
    assert len(tiny.count_saved(tmp_path)) == 2


@pytest.mark.slow
def test_the_committed_demo_rotations_are_real_fits(fit):
    for mode, path in tiny.DEMO_ROTATIONS.items():
        fresh, _ = fit(
            "--mode", mode, "--problems", *tiny.DEMO_PROBLEMS.values(), "--gen_kwargs", "max_gen_toks=128", output=mode
        )
        np.testing.assert_allclose(Rotation.load(path).inputs, fresh.inputs, atol=1e-3)
        np.testing.assert_allclose(Rotation.load(path).thinking, fresh.thinking, atol=1e-3)


def test_inspect_prints_provenance_and_geometry(capsys):
    from r2t_lmeval.method.geometry import describe

    assert main(["inspect", tiny.DEMO_ROTATIONS["base"]]) == 0
    printed, first = capsys.readouterr().out, describe(Rotation.load(tiny.DEMO_ROTATIONS["base"]))[0]
    for expected in (
        "demo/model",
        "base",
        f"{first.isa:.3f}",
        f"{first.rotated.cosine:.3f}",
        f"{first.mean_only.mse:.3g}",
    ):
        assert expected in printed
    assert main(["inspect", tiny.DEMO_ROTATIONS["base"], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["benchmarks"][0]["isa"] == first.isa
