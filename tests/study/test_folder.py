"""A study's folder is never mixed, misreported or generated again without cause."""

import errno
import fcntl
import shutil
from pathlib import Path
from unittest import mock

import pytest
import tiny
from studies import PROBLEMS, cells_of, no_report, output_of, probe_finds, run_study  # noqa: F401

from r2t_lmeval.analysis.manifest import Manifest
from r2t_lmeval.cli import main
from r2t_lmeval.method.probe import ProbeResult
from r2t_lmeval.study.run import CellRun

pytestmark = pytest.mark.usefixtures("quick_harness")
without_report = pytest.mark.usefixtures("no_report")
NEMOTRON_LIKE = "{% set enable_thinking = true %}" + tiny.HYBRID_TEMPLATE
NO_SWITCH = "{% for m in messages %}{{ m.content }}\n{% endfor %}Answer:"
SWITCHED_BY_SYSTEM = "{% if messages[0].content == '/think' %}{% set enable_thinking = true %}{% endif %}"


@without_report
def test_a_second_study_is_kept_out_until_the_first_has_ended(tmp_path, capsys):
    statuses, run = [], CellRun.run

    def start_another(cell, model):
        statuses.append(run_study(tmp_path, "--seed", 9))
        return run(cell, model)

    with mock.patch.object(CellRun, "run", start_another):
        assert run_study(tmp_path) == 0
    assert statuses == [1, 1]
    assert "Another study is running" in capsys.readouterr().err
    assert run_study(tmp_path) == 0


def test_a_file_system_without_locks_is_named_as_the_cause(tmp_path, capsys):
    with mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOLCK, "No locks available")):
        assert run_study(tmp_path) == 1
    assert "has no locks" in capsys.readouterr().err
    assert not (tmp_path / "out" / "study.json").exists()


@pytest.mark.slow
def test_an_interrupted_rerun_leaves_no_old_report_and_can_report_what_is_finished(tmp_path, capsys):
    out, run = tmp_path / "out", CellRun.run
    assert run_study(tmp_path) == 0
    assert (out / "report.html").exists()

    def stop_after_writing_r2t(cell, model):
        result = run(cell, model)
        if model.method.rotation:
            raise KeyboardInterrupt
        return result

    with mock.patch.object(CellRun, "run", stop_after_writing_r2t):
        assert run_study(tmp_path, "--seed", 9) == 130
    assert not [*out.glob("report.html"), *out.glob("table.*")]
    assert [cell.status for cell in cells_of(tmp_path).values()] == ["finished", "pending"]
    capsys.readouterr()
    assert main(["report", str(out), "--output", str(tmp_path / "report")]) == 0
    assert "not finished" in capsys.readouterr().out
    assert (tmp_path / "report" / "report.html").exists()


@without_report
def test_replacing_a_cell_keeps_the_users_own_files(tmp_path):
    assert run_study(tmp_path) == 0
    folder = tmp_path / "out" / cells_of(tmp_path)["R2T"].folder
    old_run = set(folder.glob("*.json*"))
    shutil.copytree(folder, tmp_path / "copy")
    shutil.move(tmp_path / "copy", folder / "before")
    for name in ("notes.txt", "results_annotated.json", "samples_checked.jsonl"):
        (folder / name).write_text("mine")
    own = {path: path.read_bytes() for path in folder.rglob("*.*") if path not in old_run | {folder / ".inputs"}}

    assert run_study(tmp_path, "--seed", 9) == 0
    assert {path: path.read_bytes() for path in own} == own
    assert not any(path.exists() for path in old_run)
    replaced = cells_of(tmp_path)["R2T"]
    assert (folder / replaced.results).exists()
    assert run_study(tmp_path, "--seed", 9) == 0
    assert cells_of(tmp_path)["R2T"] == replaced


@pytest.mark.slow
@without_report
def test_renaming_and_reordering_regenerate_nothing(tmp_path):
    """The svd solver turns the least rounding into another rotation."""
    shutil.copytree(tiny.DEMO_MODEL, tmp_path / "model")
    names = [Path(shutil.copy(path, tmp_path)).name for path in tiny.DEMO_PROBLEMS.values()]

    def run(model):
        tasks = [{"problems": name} for name in names]
        with tiny.generated() as requests:
            assert run_study(tmp_path, model=model, tasks=tasks, rotation=None, solvers=["svd", "nearest"]) == 0
        return len(requests)

    assert run("model") == 3 * PROBLEMS * 4
    (tmp_path / "model").rename(tmp_path / "moved")
    (tmp_path / names[0]).rename(tmp_path / "renamed.jsonl")
    names = [names[2], names[1], "renamed.jsonl"]
    assert run("moved") == 0
    manifest = Manifest.load(tmp_path / "out")
    assert list(dict.fromkeys(cell.task for cell in manifest.cells)) == ["sums", "digits", "renamed"]
    assert all(f"pretrained={tmp_path}/moved," in cell.command for cell in manifest.cells)
    assert run("moved") == 0
    assert Manifest.load(tmp_path / "out") == manifest
    with (tmp_path / "renamed.jsonl").open("a") as file:
        file.write('{"problem": "One that is past the limit.", "answer": 1}\n')
    assert run("moved") == 0


@without_report
def test_a_change_of_grader_scores_finished_cells_again_from_the_cache(tmp_path, monkeypatch):
    reasoning = {"modes": ["reasoning"], "rotation": tiny.DEMO_ROTATIONS["reasoning"]}
    assert run_study(tmp_path, **reasoning) == 0
    assert output_of(tmp_path, "R2T")[0]["results"]["r2t_custom"]["acc,none"] == 1
    monkeypatch.setattr("r2t_lmeval.harness.task._code_digest", lambda: "edited")
    monkeypatch.setattr("r2t_lmeval.harness.task.R2TTask.judge", lambda *_: {"acc": 0, "extracted": None})
    with tiny.generated() as requests:
        assert run_study(tmp_path, **reasoning) == 0
    assert output_of(tmp_path, "R2T")[0]["results"]["r2t_custom"]["acc,none"] == 0
    assert not requests


@without_report
def test_a_stock_task_with_shots_is_known_to_have_nothing_left_to_generate(tmp_path):
    """Its cells are scored again each time. Were anything missing, the derailed one would be left out."""
    rows = [{"question": f"{n}+1", "answer": "x"} for n in range(9)]
    tiny.write_task(tmp_path / "tasks", "mine", rows, num_fewshot=2)
    changes = {"tasks": ["mine"], "include_path": "tasks", "gen_kwargs": {"max_gen_toks": 4}}
    with probe_finds(lambda spec: {"derailed": True}):
        assert run_study(tmp_path, run_derailed=True, **changes) == 0
    with tiny.generated() as requests:
        assert run_study(tmp_path, **changes) == 0
    assert Manifest.load(tmp_path / "out").probes["base"]["R2T"].derailed
    assert (requests, cells_of(tmp_path)["R2T"].status) == ([], "finished")


@without_report
def test_findings_that_only_the_manifest_holds_are_kept_until_the_probe_runs_again(tmp_path):
    released = ProbeResult(derailed=True, thinks=False, surprise=7.0, norm=1.0, token_norm=1.0, first_words=["!!!"])
    with mock.patch("r2t_lmeval.study.run.probe", return_value={"R2T": released}):
        assert run_study(tmp_path, run_derailed=True, limit=2) == 0
    assert run_study(tmp_path, limit=2) == 0
    assert Manifest.load(tmp_path / "out").probes == {"base": {"R2T": released}}
    assert run_study(tmp_path, limit=3) == 0
    assert not Manifest.load(tmp_path / "out").probes["base"]["R2T"].derailed


@without_report
def test_a_model_that_cannot_be_identified_never_keeps_an_old_cell(tmp_path):
    with mock.patch("r2t_lmeval.engines.identity._custom_code", return_value="theirs.Layer"):
        for _ in range(2):
            with tiny.generated() as requests:
                assert run_study(tmp_path, rotation="none", limit=2) == 0
            assert len(requests) == 2


@pytest.mark.parametrize(
    ("template", "changes", "message"),
    [
        (NO_SWITCH, {}, "would be one run"),
        (NO_SWITCH, {"reasoning_model": "copy"}, "would be one run"),
        (SWITCHED_BY_SYSTEM + tiny.HYBRID_TEMPLATE, {"system_instruction": "/think"}, "would be one run"),
        (NEMOTRON_LIKE, {}, "no Base mode"),
    ],
    ids=["no switch", "a copy", "a system instruction", "an overruled switch"],
)
def test_one_prompt_on_one_checkpoint_is_never_both_modes(tmp_path, checkpoint, capsys, template, changes, message):
    model = checkpoint("qwen3", template=template)
    shutil.copytree(model, tmp_path / "copy")
    both = {"model": model, "modes": None, "rotation": None, "hold_out": "problem"}
    assert run_study(tmp_path, **both, **changes) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    other = checkpoint("qwen3", template=NO_SWITCH, seed=1)
    assert run_study(tmp_path, "--dry-run", **both | {"model": other, "reasoning_model": model}) == 0


@without_report
def test_a_study_stops_when_its_base_baseline_thinks(tmp_path, checkpoint, capsys):
    tiny.random_rotation().save(tmp_path / "random.safetensors")
    for expected in (PROBLEMS, 0):
        with tiny.scripted(tiny.right_answer), tiny.generated() as requests:
            assert run_study(tmp_path, model=checkpoint("qwen3"), rotation="random.safetensors") == 1
        assert "modes: [reasoning]" in capsys.readouterr().err
        assert len(requests) == expected
        assert cells_of(tmp_path)["baseline"].status == "pending"
