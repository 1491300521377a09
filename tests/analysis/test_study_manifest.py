import json

import numpy as np
import pytest

from benchmarks.synthetic_runs import planned_cell, sample_lines, write_cell, write_manifest, write_run
from r2t_lmeval.analysis.manifest import Cell, Manifest
from r2t_lmeval.analysis.report import write_report
from r2t_lmeval.errors import R2TError
from r2t_lmeval.method.probe import ProbeResult


def lines(right):
    return sample_lines(np.arange(20)[:, None] < right)


def test_a_manifest_survives_saving(tmp_path):
    cells = [write_cell(tmp_path, "t", "base", "baseline", lines(3)), planned_cell("t", "base", "R2T", "derailed")]
    probe = ProbeResult(derailed=True, thinks=False, surprise=7.5, norm=120, token_norm=3, first_words=[", , ,"])
    manifest = Manifest(
        name="a", models={"base": "m"}, hold_out="problem", probes={"base": {"R2T": probe}}, cells=cells
    )
    manifest.save(tmp_path)
    assert Manifest.load(tmp_path) == manifest
    stored = json.loads((tmp_path / "study.json").read_text())
    assert stored["format_version"] == 3
    (tmp_path / "study.json").write_text(json.dumps(stored | {"format_version": 2}))
    assert Manifest.load(tmp_path) == manifest


def test_a_study_of_format_1_opens_whole(tmp_path):
    cells = []
    for right, primer, solver in [
        (4, None, None),
        (14, "rotated", "svd"),
        (6, "rotated", "nearest"),
        (5, "mean", None),
    ]:
        folder = f"cells/{primer}-{solver}"
        write_run(tmp_path / folder, {"r2t_aime25": lines(right)}, primer=primer, solver=solver)
        names = {"task": "aime", "lm_eval_task": "r2t_aime25", "mode": "base", "folder": folder, "command": "lm_eval"}
        cells.append(names | {"primer": primer, "solver": solver})
    models, paper = {"base": "a", "reasoning": "b"}, {"aime": {"base": {"acc": 43.33}}}
    stored = {"name": "old", "note": "", "models": models, "layout": "open", "pairs": "examples", "rotations": {}}
    (tmp_path / "study.json").write_text(json.dumps({"format_version": 1, **stored, "cells": cells, "paper": paper}))

    manifest = Manifest.load(tmp_path)
    assert [(cell.condition, cell.control) for cell in manifest.cells] == [
        ("baseline", False),
        ("R2T", False),
        ("R2T (nearest)", False),
        ("mean", True),
    ]
    assert manifest.cells[1].arguments == {"primer": "rotated", "solver": "svd", "layout": "open", "pairs": "examples"}
    assert (manifest.models, manifest.paper, manifest.hold_out) == (models, paper, "benchmark")
    assert "R2T (layout=open, solver=svd) helped: +50.0 points" in write_report(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda fields: fields.update(format_version=4), "format version 4"),
        (lambda fields: fields.update(format_version=1), "damaged"),
        (lambda fields: fields["cells"].extend(fields["cells"]), "twice"),
        (lambda fields: fields["cells"][0].update(status="finished"), "has a folder"),
        (lambda fields: fields.update(models={}), "no model"),
    ],
)
def test_a_manifest_that_makes_no_sense_is_refused(tmp_path, edit, message):
    with pytest.raises(R2TError, match="is not a study"):
        Manifest.load(tmp_path)
    write_manifest(tmp_path, [planned_cell("t", "base", "baseline")])
    fields = json.loads((tmp_path / "study.json").read_text())
    edit(fields)
    (tmp_path / "study.json").write_text(json.dumps(fields))
    with pytest.raises(R2TError, match=message):
        Manifest.load(tmp_path)


def test_a_changed_manifest_takes_the_old_report_with_it_and_leaves_the_users_files(tmp_path):
    def files():
        return {path for path in tmp_path.rglob("*") if path.is_file()}

    cells = [write_cell(tmp_path, "t", "base", name, lines(5)) for name in ("baseline", "R2T")]
    write_manifest(tmp_path, cells)
    for name in ("figures/mine.pdf", "samples/mine.html", "tables/mine.tex"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    before = files()
    write_report(tmp_path)
    manifest = Manifest.load(tmp_path)
    manifest.save(tmp_path)
    assert tmp_path / "report.html" in files()
    manifest.with_cell(Cell(task="t", lm_eval_task="t", mode="base", condition="R2T")).save(tmp_path)
    assert files() == before


def test_a_cell_that_a_later_run_replaced_is_not_finished(tmp_path):
    write_manifest(tmp_path, [write_cell(tmp_path, "t", "base", name, lines(5)) for name in ("baseline", "R2T")])
    for path in list(tmp_path.glob("t/base-R2T/*/*")):
        path.rename(path.with_name(path.name.replace("2026", "2027")))
    assert "provisional: 1 of 2 cells" in write_report(tmp_path)
