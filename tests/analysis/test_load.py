import runpy
import shutil
import sys

import numpy as np
import pytest
import tiny
from compared_runs import as_stock, configured, edit_results, lines, model_args, weights

import r2t_lmeval
from benchmarks.synthetic_runs import planned_cell, sample_lines, write_cell, write_manifest, write_run
from r2t_lmeval.problems import problem_identity

MARKS = dict(zip(["baseline", "R2T"], np.random.default_rng(0).random((2, 10, 3)) < 0.5, strict=True))
TRACE = "A long trace. " * 1000


def write_study(folder, problems=10, **recorded):
    cells = [
        write_cell(folder, "t", "base", name, sample_lines(marks[:problems], trace=TRACE), weights="one", **recorded)
        for name, marks in MARKS.items()
    ]
    write_manifest(folder, [*cells, planned_cell("t", "base", "mean"), planned_cell("t", "base", "empty", "same")])
    return folder


def test_a_study_has_a_row_for_each_sample_with_its_whole_texts(tmp_path):
    table = r2t_lmeval.load(str(write_study(tmp_path / "study")))
    assert len(table) == 60
    for name, marks in MARKS.items():
        scores = table[table["condition"] == name].pivot_table("score", "doc_id", "sample")
        assert np.array_equal(scores, marks)
    row = table.iloc[7]
    assert row[["model", "task", "mode", "doc_id", "sample", "gold"]].tolist() == ["org/study", "t", "base", 2, 1, "14"]
    assert (row["trace"], row["tokens"], row["problem"]) == (TRACE, 3500, problem_identity("What is 2 times 7?"))
    assert row["answer"] == f"An answer. It is {row['extracted']}."


def test_a_sample_is_one_row_however_many_folders_hold_it(tmp_path):
    full, pilot = write_study(tmp_path / "full"), write_study(tmp_path / "pilot", problems=4)
    copy = shutil.copytree(full, tmp_path / "copy")
    assert len(r2t_lmeval.load(pilot, full, copy, full / "t/base-baseline")) == 60
    assert len(r2t_lmeval.load(full, write_study(tmp_path / "reseeded", seed=1))) == 120


def test_log_likelihood_runs_of_two_revisions_are_not_copies(tmp_path):
    def run(revision, right):
        made = lines(np.full((12, 1), right), lambda line: line.update(resps=[[[f"-{right}.5", "False"]]]))
        for line in made:
            del line["generations"]
        edits = as_stock, weights(None), model_args(revision=revision), configured(output_type="multiple_choice")
        return edit_results(write_run(tmp_path / revision, {"t": made}), *edits)

    assert r2t_lmeval.load(run("step1", 0), run("step2", 1))["score"].tolist() == [0] * 12 + [1] * 12


def test_a_stock_models_trace_is_told_from_its_answer(tmp_path):
    def think(line):
        line["resps"] = [[f"<think>Hm.</think>{answer}" for answer in line["filtered_resps"][0]]]
        line["generations"] = [{"acc": 1}] * 2

    row = r2t_lmeval.load(edit_results(write_run(tmp_path, {"t": lines(edit=think)}), as_stock)).iloc[0]
    assert row[["trace", "answer", "traced"]].tolist() == ["<think>Hm.</think>", "An answer. It is 0.", 1]
    assert np.isnan(row["tokens"])


def test_no_samples_make_an_empty_table_and_no_folder_an_error(tmp_path):
    write_manifest(tmp_path, [planned_cell("t", "base", "baseline")])
    assert r2t_lmeval.load(tmp_path)["score"].empty
    with pytest.raises(r2t_lmeval.R2TError, match="Give load the folder"):
        r2t_lmeval.load()


def test_the_example_prints_each_conditions_score_and_draws_it(tmp_path, monkeypatch, capsys):
    write_study(tmp_path / "r2t-demo")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["plot_study.py"])
    runpy.run_path(str(tiny.ROOT / "examples" / "plot_study.py"))
    assert f"{MARKS['R2T'].mean():.3f}" in capsys.readouterr().out
    assert (tmp_path / "accuracy-by-tokens.png").read_bytes().startswith(b"\x89PNG")
