import shutil

import numpy as np
import pytest
from compared_runs import edit_results, identity
from scipy import stats

from benchmarks.synthetic_runs import SAMPLING, planned_cell, sample_lines, write_cell, write_manifest, write_run
from r2t_lmeval.analysis.conclusion import Findings, conclude
from r2t_lmeval.analysis.samples import load_arms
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


def findings_of(*folders):
    return Findings.of(load_arms(folders, "none"))


def conclusion(*folders):
    return " ".join(conclude(findings_of(*folders)))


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
        ({"R2T": 14, "mean": "pending", "random": 4}, ["Until the controls are finished"]),
        ({"R2T": 14, "mean": "pending"}, ["no finished control"]),
        ({"R2T": 14, "mean": 4, "nothinking": 14}, ["could not be told from nothinking (+0.0)", "cannot be credited"]),
        ({"nothinking": 14, "cot": 4}, ["nothinking (+50.0) helped; cot (+0.0) made no clear difference"]),
        ({"baseline": 20, "R2T": 20}, ["No problem's score changed.", "at its ceiling (100.0%)"]),
    ],
)
def test_the_conclusion_says_what_the_cells_show(tmp_path, right, phrases):
    write_manifest(tmp_path, cells(tmp_path, {"baseline": 4} | right))
    text = conclusion(tmp_path)
    assert [phrase for phrase in phrases if phrase not in text] == [], text
    assert "Reasoning" not in text


def test_tasks_that_say_nothing_alone_can_agree(tmp_path):
    write_manifest(tmp_path, [cell for task in "abc" for cell in cells(tmp_path, {"baseline": 4, "R2T": 8}, task)])
    families = findings_of(tmp_path).families
    (pooled,) = families["pooled"]
    assert {row.outcome for row in families["differences"]} == {"no clear difference"}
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
    assert "The interval excludes zero, but Holm's correction" in conclusion(tmp_path)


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
    assert "stopped thinking. Of the treated samples, 0.0% wrote a trace (against 100.0%)" in conclusion(tmp_path)


def test_holding_out_one_problem_and_running_despite_the_probe_are_stated(tmp_path):
    probes = {"base": {"R2T": ProbeResult(True, False, None, None, None, [", , ,"])}}
    write_manifest(tmp_path, cells(tmp_path, {"baseline": 14, "R2T": 0}), hold_out="problem", probes=probes)
    text = conclusion(tmp_path)
    assert "(hold_out=problem)" in text
    assert "The probe had found that R2T derails" in text


def study(folder, right, *, name="study", **options):
    """All such studies are of one model."""
    recorded = {condition: {"weights": "one"} | options.pop(condition, {}) for condition in right}
    write_manifest(folder, cells(folder, right, **options, **recorded), name=name)
    return folder


@pytest.mark.parametrize("rotation", ["the full study's", "its own"])
def test_a_pilot_does_not_move_its_full_study(tmp_path, rotation):
    full = study(
        tmp_path / "full", {"baseline": 10, "R2T": 11}, problems=40, R2T={"rotation_digest": "the full study's"}
    )
    right = {"baseline": 8, "R2T": 5 if rotation == "its own" else 8}
    pilot = study(tmp_path / "pilot", right, problems=8, R2T={"rotation_digest": rotation})
    (alone,) = findings_of(full).families["pooled"]
    assert alone.effect.delta.mean == pytest.approx(0.025)
    for folders in [(pilot, full), (full, pilot)]:
        assert findings_of(*folders).families["pooled"][0].effect == alone.effect


@pytest.mark.parametrize("name", ["study", "renamed"])
def test_a_copy_of_a_study_adds_nothing(tmp_path, name):
    first = study(tmp_path / "a", {"baseline": 4, "R2T": 8})
    copy = shutil.copytree(first, tmp_path / "b")
    (copy / "study.json").write_text((first / "study.json").read_text().replace('"study"', f'"{name}"'))
    assert findings_of(first, copy).families["pooled"][0].effect == findings_of(first).families["pooled"][0].effect


def test_two_seeds_of_one_model_are_more_samples_of_the_same_problems(tmp_path):
    seeds = [
        study(tmp_path / str(seed), {"baseline": 4, "R2T": right}, baseline={"seed": seed}, R2T={"seed": seed})
        for seed, right in enumerate([8, 12])
    ]
    assert "+30.0 points" in conclusion(*seeds)
    assert "p = 0.008), over 1 task and 1 model (20 problems)" in conclusion(*seeds)


@pytest.mark.parametrize("change", [{"adapters": "a LoRA"}, {"config": {"rms_norm_eps": 0.01}}])
def test_another_model_on_the_same_weights_is_not_taken_for_a_pilot(tmp_path, change):
    plain = study(tmp_path / "plain", {"baseline": 4, "R2T": 24}, problems=40)
    changed = study(tmp_path / "changed", {"baseline": 14, "R2T": 4})
    for results in changed.rglob("results_*"):
        edit_results(results, identity(**change))
    text = conclusion(plain, changed)
    assert "made no clear difference: +0.0 points" in text
    assert "1 task and 2 models" in text


def test_plain_outputs_of_one_task_each_are_pooled(tmp_path):
    def run(task, right, **method):
        lines = sample_lines(np.arange(20)[:, None] < right, preamble=task)
        return write_run(tmp_path / f"{task}{right}", {task: lines}, **method)

    runs = [run("t", 4), run("t", 14, primer="rotated"), run("u", 14)]
    assert "+0.0 points" in conclusion(*runs, run("u", 4, primer="rotated"))
    assert "R2T helped: +50.0 points" in conclusion(*runs, run("u", 5, primer="rotated", layout="open"))


@pytest.mark.parametrize(
    ("recorded", "label"),
    [
        ({"layout": "open"}, "layout=open"),
        ({"drop_outliers": 32}, "drop_outliers=32"),
        ({"traces": "wrong"}, "traces=wrong"),
        ({"think_budget": 64}, "think_budget=64"),
        ({"hold_out": "problem"}, "hold_out=problem"),
    ],
)
def test_an_altered_r2t_is_labelled_and_pooled_apart(tmp_path, recorded, label):
    plain = study(tmp_path / "a", {"baseline": 4, "R2T": 14}, R2T={"layout": "closed", "traces": "correct"})
    altered = study(tmp_path / "b", {"baseline": 14, "R2T": 4}, R2T=recorded)
    text = conclusion(plain, altered)
    assert "R2T helped: +50.0" in text
    assert f"R2T ({label}) did harm: -50.0" in text
    assert f"In Base mode, R2T ({label}) did harm" in conclusion(altered)


def test_other_conditions_of_one_name_are_pooled_only_if_they_are_the_same(tmp_path):
    first = study(tmp_path / "a", {"baseline": 4, "soft": 14})
    second = study(tmp_path / "b", {"baseline": 14, "soft": 4}, soft={"scale": 2})
    assert "soft (+50.0) helped; soft (scale=2) (-50.0) did harm" in conclusion(first, second)


def test_a_control_in_another_study_does_not_credit_the_rotation(tmp_path):
    for name, right in [("a", {"baseline": 4, "R2T": 14, "mean": 4}), ("b", {"baseline": 4, "R2T": 14})]:
        write_manifest(tmp_path / name, cells(tmp_path / name, right))
    assert "comes from the rotation" in conclusion(tmp_path / "a")
    assert "cannot yet be credited" in conclusion(tmp_path / "a", tmp_path / "b")


def test_a_control_that_could_not_be_compared_does_not_credit_the_rotation(tmp_path):
    hotter = {"sampling": {"t": SAMPLING | {"temperature": 2.0}}}
    text = conclusion(study(tmp_path, {"baseline": 4, "R2T": 14, "mean": 4, "random": 14}, random=hotter))
    assert "R2T could not be compared with random (sampling differs), so the gain cannot yet be credited" in text


def test_a_mean_control_with_other_changes_does_not_credit_the_rotation(tmp_path):
    text = conclusion(study(tmp_path, {"baseline": 4, "R2T": 14, "mean": 4}, mean={"scale": 50}))
    assert "beat mean" in text
    assert "comes from the rotation" not in text


def test_a_primer_that_makes_a_base_model_think_stays_in_the_pool(tmp_path):
    baseline = write_cell(tmp_path, "t", "base", "baseline", sample_lines(np.zeros((20, 1)), trace=""))
    thinking = write_cell(tmp_path, "t", "base", "R2T", sample_lines(np.ones((20, 1))), mode_asked="base")
    (results,) = (tmp_path / thinking.folder).rglob("results_*")  # As earlier releases recorded it.
    results.write_text(results.read_text().replace('"mode": "base"', '"mode": "reasoning"'))
    write_manifest(tmp_path, [baseline, thinking])
    assert "R2T helped: +100.0" in conclusion(tmp_path)
    assert "started thinking. Of the treated samples, 100.0% wrote a trace (against 0.0%)" in conclusion(tmp_path)


def test_running_out_of_budget_is_stated_beside_the_verdict(tmp_path):
    def cell(condition):
        lines = list(sample_lines(np.zeros((20, 1))))
        for line in lines:
            line["generations"][0]["finish_reason"] = "length"
        return write_cell(tmp_path, "t", "reasoning", condition, lines)

    write_manifest(tmp_path, [cell("baseline"), cell("R2T")])
    assert "100.0% ran out of budget (against 100.0%)" in conclusion(tmp_path)


def test_what_a_condition_sets_for_itself_is_no_confound(tmp_path):
    def cell(condition, right, instruction="", **settings):
        lines = list(sample_lines(np.arange(20)[:, None] < right))
        for line in lines:
            line["arguments"]["gen_args_0"]["arg_0"] += instruction
        return write_cell(tmp_path, "t", "base", condition, lines, sampling={"t": SAMPLING | settings})

    sound = [cell("baseline", 4), cell("R2T", 18), cell("cot", 6, "Think."), cell("hot", 8, temperature=1.0)]
    write_manifest(tmp_path, sound)
    assert "R2T beat cot (+60.0) and hot (+50.0)" in conclusion(tmp_path)
    cell("cot", 6, "Think.", temperature=1.0)
    cell("hot", 8, temperature=1.0, max_gen_toks=10)
    assert [each.outcome for each in findings_of(tmp_path).families["controls"]] == [
        "sampling differs",
        "budgets differ",
    ]


def test_the_conclusion_names_only_a_few_of_many_conditions(tmp_path):
    baseline, rotated, soft = cells(tmp_path, {"baseline": 4, "R2T": 4, "soft": 4})
    write_manifest(tmp_path, [baseline, rotated, *(soft.model_copy(update={"condition": f"c{n}"}) for n in range(12))])
    assert "c0 (+0.0), c1 (+0.0), c2 (+0.0) and 9 others made no clear difference" in conclusion(tmp_path)
