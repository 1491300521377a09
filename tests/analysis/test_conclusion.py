import numpy as np
import pytest
from scipy import stats

from benchmarks.synthetic_runs import planned_cell, sample_lines, write_cell, write_manifest
from r2t_lmeval.analysis.conclusion import conclude
from r2t_lmeval.analysis.findings import load_findings
from r2t_lmeval.analysis.pooled import PooledFindings
from r2t_lmeval.method.probe import ProbeResult


def cells(folder, right, task="t", mode="base", problems=20, **recorded):
    """`right` gives each condition's number of right answers, or the status of a cell that has none."""
    made = []
    for condition, count in right.items():
        if isinstance(count, str):
            made.append(planned_cell(task, mode, condition, count))
        else:
            lines = sample_lines(np.arange(problems)[:, None] < count, preamble=task)
            made.append(write_cell(folder, task, mode, condition, lines, **recorded.get(condition, {})))
    return made


def conclusion(*folders):
    findings = load_findings(folders)
    return " ".join(conclude(findings, PooledFindings.of(findings)))


@pytest.mark.parametrize(
    ("right", "phrases"),
    [
        ({"R2T": 14}, ["In Base mode, R2T helped: +50.0 points", "p = 0.002", "1 task (20 problems)", "no control"]),
        ({"R2T": 14, "mean": 5, "random": 4}, ["beat mean (+45.0) and random (+50.0)", "comes from the rotation"]),
        ({"R2T": 14, "mean": 13, "random": 4}, ["could not be told from mean (+5.0)", "cannot be credited"]),
        ({"R2T": 14, "random": 4}, ["not just any vector will do", "The mean control would tell"]),
        ({"R2T": 14, "empty": "same"}, ["beat empty (+50.0)", "any vector might do as well"]),
        ({"R2T": 6}, ["made no clear difference: +10.0", "would probably miss an effect below"]),
        ({"baseline": 14, "R2T": 4, "random": 14}, ["R2T did harm: -50.0", "lost to random (-50.0)"]),
        (
            {"R2T": "derailed", "soft": 14, "mean": "derailed"},
            ["R2T derailed", "soft (+50.0) helped", "derailed: mean"],
        ),
        ({"R2T": "pending"}, ["provisional: 1 of 2 cells", "no pooled verdict on R2T (not finished)"]),
        ({"baseline": "pending", "R2T": "pending", "empty": "same"}, ["provisional: 3 of 3 cells"]),
        ({}, ["R2T was not run"]),
    ],
)
def test_the_conclusion_says_what_the_cells_show(tmp_path, right, phrases):
    write_manifest(tmp_path, cells(tmp_path, {"baseline": 4} | right))
    text = conclusion(tmp_path)
    assert [phrase for phrase in phrases if phrase not in text] == [], text
    assert "Reasoning" not in text


def test_tasks_that_say_nothing_alone_can_agree(tmp_path):
    write_manifest(tmp_path, [cell for task in "abc" for cell in cells(tmp_path, {"baseline": 4, "R2T": 8}, task)])
    findings = load_findings([tmp_path])
    (pooled,) = PooledFindings.of(findings).main
    assert {row.outcome for row in findings.main} == {"no clear difference"}
    assert (pooled.outcome, pooled.effect.p) == ("better", pytest.approx(stats.binomtest(12, 12).pvalue))


def test_each_task_weighs_the_same_whatever_its_size(tmp_path):
    small, large = (
        cells(tmp_path, {"baseline": 0, "R2T": 10}),
        cells(tmp_path, {"baseline": 9, "R2T": 9}, "u", problems=99),
    )
    write_manifest(tmp_path, small + large)
    assert "+25.0 points" in conclusion(tmp_path)


def test_a_problem_counts_once_however_many_models_answer_it(tmp_path):
    folders = [tmp_path / name for name in "abcd"]
    for folder in folders:
        write_manifest(folder, cells(folder, {"baseline": 4, "R2T": 8}))
    assert "p = 0.125), over 1 task and 4 models (20 problems)" in conclusion(*folders, folders[0])


def test_both_modes_are_corrected_together(tmp_path):
    both = cells(tmp_path, {"baseline": 4, "R2T": 10}) + cells(tmp_path, {"baseline": 4, "R2T": 4}, mode="reasoning")
    write_manifest(tmp_path, both)
    assert "significant alone, but is not once both modes" in conclusion(tmp_path)


def test_a_confounded_row_is_left_out_of_the_pool(tmp_path):
    changed = {"baseline": {"think_close": "a"}, "R2T": {"think_close": "b"}}
    sound, confounded = (
        cells(tmp_path, {"baseline": 4, "R2T": 4}),
        cells(tmp_path, {"baseline": 0, "R2T": 20}, "u", **changed),
    )
    write_manifest(tmp_path, sound + confounded)
    text = conclusion(tmp_path)
    assert "no clear difference: +0.0" in text
    assert "without u (think_close differs)" in text


def test_a_run_that_stopped_thinking_cannot_pass_for_reasoning(tmp_path):
    silent = write_cell(tmp_path, "t", "reasoning", "R2T", sample_lines(np.ones((20, 1)), preamble="t", trace=""))
    write_manifest(tmp_path, [*cells(tmp_path, {"baseline": 4}, mode="reasoning"), silent])
    assert "stopped thinking: 0% of the primed samples wrote a trace, against 100%" in conclusion(tmp_path)


def test_holding_out_one_problem_and_running_despite_the_probe_are_stated(tmp_path):
    probes = {"base": {"R2T": ProbeResult(True, False, None, None, None, [", , ,"])}}
    write_manifest(tmp_path, cells(tmp_path, {"baseline": 14, "R2T": 0}), hold_out="problem", probes=probes)
    text = conclusion(tmp_path)
    assert "(hold_out=problem)" in text
    assert "The probe had found that R2T derails" in text
