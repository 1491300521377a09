import json
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from compared_runs import (
    RIGHT,
    WRONG,
    all_right,
    all_wrong,
    as_stock,
    as_stock_task,
    configured,
    edit_results,
    lines,
    model_args,
    r2t,
    row,
)
from scipy import stats

from benchmarks.synthetic_runs import DATE, write_run
from r2t_lmeval.analysis.compare import compare_runs
from r2t_lmeval.analysis.report import report_folders
from r2t_lmeval.analysis.runs import load_run
from r2t_lmeval.analysis.samples import load
from r2t_lmeval.errors import R2TError
from r2t_lmeval.method.probe import ProbeResult

baseline, treated = pytest.fixture(all_wrong, name="baseline"), pytest.fixture(all_right, name="treated")


@pytest.fixture(scope="module")
def harness_runs(tmp_path_factory):
    """Runs of a scripted model, written by lm-eval itself, by how many of 20 problems it gets right."""
    from lm_eval import simple_evaluate
    from lm_eval.loggers import EvaluationTracker
    from lm_eval.tasks import TaskManager
    from offline_dummy import OfflineDummy

    class Scripted(OfflineDummy):
        def generate_until(self, requests, **_):
            return [f"it is {request.doc['a'] if request.doc_id < self.right else 'x'}" for request in requests]

        def loglikelihood(self, requests, **_):
            return [(-float(request.idx != request.doc_id % 3), False) for request in requests]

    folder = tmp_path_factory.mktemp("harness")
    (folder / "data.jsonl").write_text("".join(json.dumps({"q": f"{i}\u2028?", "a": str(i)}) + "\n" for i in range(20)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "doc_to_text": "q",
    }
    number = [{"function": "regex", "regex_pattern": r"(\d+)"}, {"function": "take_first"}]
    sums = {
        "task": "sums",
        "doc_to_target": "a",
        "generation_kwargs": {"until": ["\n"]},
        "filter_list": [{"name": "number", "filter": number}, {"name": "raw", "filter": number[1:]}],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    choice = {
        "task": "choice",
        "output_type": "multiple_choice",
        "doc_to_choice": ["x", "y"],
        "doc_to_target": 0,
        "metric_list": [{"metric": "f1"}, {"metric": "acc"}],
    }
    runs = {}
    for right, name in [(5, "folder"), (13, "named/out.json")]:
        model, tracker = Scripted(), EvaluationTracker(output_path=str(folder / name))
        model.right = right
        results = simple_evaluate(
            model,
            tasks=[common | sums, common | choice],
            task_manager=TaskManager(include_defaults=False),
            evaluation_tracker=tracker,
            bootstrap_iters=0,
            torch_random_seed=None,
        )
        samples = results.pop("samples")
        tracker.save_results_aggregated(results, samples)
        for task, logged in samples.items():
            tracker.save_results_samples(task, logged)
        runs[right] = folder / name.partition("/")[0]
    return runs[5], runs[13]


def test_lm_evals_own_output_gives_the_scripted_scores(harness_runs):
    result = row(*harness_runs, task="sums")
    assert [result[key] for key in ("baseline", "treated", "delta", "n", "won", "lost")] == [0.25, 0.65, 0.4, 20, 8, 0]
    assert result["p"] == pytest.approx(stats.binomtest(8, 8).pvalue)
    assert result["p_holm"] == pytest.approx(2 * result["p"])
    assert (result["metric"], result["filter"], result["verdict"]) == ("exact_match", "number", "better")
    assert row(*reversed(harness_runs), task="sums")["verdict"] == "worse"


def test_text_names_the_metric_and_the_rows_that_are_never_primed(harness_runs):
    text = compare_runs(*harness_runs).to_text()
    assert "exact_match,number" in text
    assert "no clear difference (never primed)" in text
    assert "Neither run is primed" in text


def test_lm_evals_own_output_can_be_reported_and_loaded(harness_runs, tmp_path):
    text = " ".join(report_folders(harness_runs, tmp_path).split())
    assert "named (+40.0) helped" in text  # The log-likelihood task is not pooled with it.
    scores = load(*harness_runs).groupby(["task", "condition"])["score"].mean()
    assert scores["sums"].to_dict() == {"baseline": 0.25, "named": 0.65}


def test_a_filter_can_be_chosen_and_tasks_without_the_metric_are_named(harness_runs):
    result = json.loads(compare_runs(*harness_runs, "exact_match,raw").to_json())
    assert {name: task["treated"] for name, task in result["tasks"].items()} == {"sums": 0}
    assert any("Left out: choice" in note for note in result["notes"])


def test_a_metric_that_is_no_mean_over_problems_is_refused(harness_runs):
    with pytest.raises(R2TError, match=r"choice has no metric 'f1' that is a mean.*acc,none"):
        compare_runs(*harness_runs, "f1")


def test_problems_are_paired_whatever_the_order_of_lines(tmp_path):
    first, second = np.random.default_rng(0).random((2, 40, 8)) < 0.5
    result = row(write_run(tmp_path / "a", {"t": lines(first)}), write_run(tmp_path / "b", {"t": lines(second)[::-1]}))
    reference = stats.ttest_rel(second.mean(axis=1), first.mean(axis=1)).confidence_interval()
    assert (result["low"], result["high"]) == pytest.approx(reference, abs=3e-3)
    assert (result["n"], result["samples"]["treated"]) == (40, 8)


def test_fewer_tokens_are_better(tmp_path, baseline):
    wordy = write_run(tmp_path / "wordy", {"t": lines(trace="x" * 400)})
    result = row(baseline, wordy, "tokens")
    assert (result["delta"], result["verdict"], result["won"], result["lost"]) == (98, "worse", 0, 12)
    assert result["tokens"] == {"baseline": 2, "treated": 100}


def test_a_tasks_own_direction_is_obeyed(baseline, treated):
    edit_results(baseline, lambda results: results.update(higher_is_better={"t": {"acc": False}}))
    assert row(baseline, treated)["verdict"] == "worse"


def test_a_metric_of_some_problems_is_paired_over_those(tmp_path):
    def by_level(line):
        line["metrics"].append(name := f"acc_level_{line['doc_id'] % 3}")
        line[name] = line["acc"]

    runs = [write_run(tmp_path / str(i), {"t": lines(marks, by_level)}) for i, marks in enumerate([WRONG, RIGHT])]
    assert (row(*runs)["n"], row(*runs, "acc_level_1")["n"]) == (12, 4)


def test_a_verdict_lost_to_holms_correction_is_explained(tmp_path):
    six_wins = np.arange(12)[:, None] < 6
    first = write_run(tmp_path / "a", {"t": lines(WRONG[:, :1]), "u": lines(), "only_here": lines()})
    second = write_run(tmp_path / "b", {"t": lines(six_wins), "u": lines()})
    result = row(first, second)
    assert (result["p"], result["p_holm"]) == pytest.approx((1 / 32, 1 / 16))
    assert result["verdict"] == "no clear difference"
    assert "Holm" in result["notes"][0]
    assert "only one run has them: only_here" in compare_runs(first, second).to_text()


def test_five_wins_are_not_significant_so_their_interval_includes_zero(tmp_path, baseline):
    five_halves = np.array([[1, 0]] * 5 + [[0, 0]] * 7)
    result = row(baseline, write_run(tmp_path / "b", {"t": lines(five_halves)}))
    assert result["low"] < 0
    assert (result["verdict"], result["notes"]) == ("no clear difference", [])


def test_a_document_may_hold_nan(tmp_path):
    run = write_run(tmp_path, {"t": lines(edit=lambda line: line["doc"].update(level=float("nan")))})
    assert row(run, run)["n"] == 12


def test_one_problem_gives_strict_json(tmp_path):
    run = write_run(tmp_path, {"t": lines(RIGHT[:1])})
    result = row(run, run)
    assert (result["low"], result["high"], result["p"], result["detectable"]) == (-1, 1, 1, None)


@pytest.mark.parametrize(("finding", "verb"), [("derailed", "derails"), ("disturbed", "disturbs")])
def test_what_the_probe_found_is_passed_on(baseline, treated, finding, verb):
    probe = asdict(ProbeResult(False, False, None, None, None, [])) | {finding: True}
    assert verb in compare_runs(baseline, edit_results(treated, r2t(probe=probe))).to_text()


def test_swapped_folders_are_pointed_out(baseline, treated):
    assert "right order" in compare_runs(treated, baseline).to_text()
    assert compare_runs(baseline, treated).notes == []


def test_every_way_of_naming_a_run_finds_it(baseline):
    assert {load_run(path).path for path in (baseline, baseline.parent, baseline.parent.parent)} == {baseline}


def test_a_results_file_can_be_named_from_its_own_folder(baseline, treated, monkeypatch):
    monkeypatch.chdir(baseline.parent)
    assert row(Path(baseline.name), treated)["verdict"] == "better"


def test_several_runs_in_one_folder_must_be_chosen_between(baseline, treated):
    for file in treated.parent.iterdir():
        shutil.copy(file, baseline.with_name(file.name.replace("2026", "2027")))
    later = baseline.with_name(baseline.name.replace("2026", "2027"))
    with pytest.raises(R2TError, match=f"(?s)holds 2 runs.*{baseline.name}.*{later.name}"):
        load_run(baseline.parent.parent)
    assert row(baseline, later)["delta"] == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "cut short at line 12"),
        (lambda text: "".join(text.splitlines(keepends=True)[:9]), "holds 9 of 12 problems"),
        (lambda text: "", "holds 0 of 12 problems"),
        (lambda text: text + text, "problem 0 twice"),
        (lambda text: "[1, 2]\n" + text, "damaged or cut short at line 1"),
        (lambda text: text.replace('"acc": 0.0', '"acc": 1.0', 1), "do not average"),
    ],
)
def test_a_damaged_samples_file_is_refused(baseline, damage, message):
    samples = baseline.with_name(f"samples_t_{DATE}.jsonl")
    samples.write_text(damage(samples.read_text()))
    with pytest.raises(R2TError, match=message):
        load_run(baseline)


def test_an_incomplete_folder_is_refused(baseline):
    baseline.with_name(f"samples_t_{DATE}.jsonl").unlink()
    with pytest.raises(R2TError, match="stopped while saving"):
        load_run(baseline.parent)
    edit_results(baseline, lambda results: results.update(task_hashes={}))
    with pytest.raises(R2TError, match="with --log_samples"):
        load_run(baseline.parent)
    baseline.write_text(baseline.read_text()[:50])
    with pytest.raises(R2TError, match="damaged, cut short"):
        load_run(baseline.parent)
    baseline.unlink()
    with pytest.raises(R2TError, match="no run finished there"):
        load_run(baseline.parent)
    with pytest.raises(R2TError, match="There is no folder"):
        load_run(baseline.parent / "absent")


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"t": lines(RIGHT[:10])}, "different problems.*10 in common"),
        ({"t": lines(edit=lambda line: line["doc"].update(problem="Another"))}, "different problems.*0 in common"),
        ({"t": lines(edit=lambda line: line.update(target="7"))}, "different problems.*1 in common"),
        ({"u": lines()}, "no task in common"),
    ],
)
def test_runs_over_different_problems_are_refused(tmp_path, baseline, tasks, message):
    with pytest.raises(R2TError, match=message):
        compare_runs(baseline, write_run(tmp_path / "other", tasks))


def test_how_an_image_was_logged_does_not_matter(tmp_path):
    def run(address, image):
        logged = {"image": image, "figures": [f"<PIL.Image.Image size=4x4 at 0x{address}>"]}
        return write_run(tmp_path / address, {"t": lines(edit=lambda line: line["doc"].update(logged))})

    assert row(run("7F00", "<PIL.Image.Image at 0x7F00>"), run("5A10", "9c1185a5"))["n"] == 12


def listed(times, edit=lambda line: None):
    """Lines for 40 problems that are each listed `times` times, with ids of their own."""

    def repeat(line):
        number = line["doc_id"] % 40
        line["doc"].update(problem=f"Q{number}", prompt=f"Q{number}", answer=str(number))
        line["target"] = str(number)
        line["arguments"]["gen_args_0"]["arg_0"] = f"<user>Q{number}"
        edit(line)

    return lambda marks: lines(np.tile(marks, times).reshape(40 * times, -1), repeat)


def few_shot(line):
    line["arguments"]["gen_args_0"]["arg_0"] = f"Example {line['doc_id']}. {line['doc']['problem']}"


def retyped(line):
    request = line["arguments"]["gen_args_0"]
    request["arg_0"] = request["arg_0"] + "\n" * (line["doc_id"] // 40)


FEW_SHOT = configured(num_fewshot=1, doc_to_text="Question: {{problem}} Answer:", doc_to_target="{{answer}}")


@pytest.mark.parametrize(("edit", "config"), [(retyped, configured()), (few_shot, FEW_SHOT)])
def test_a_problem_listed_eight_times_is_one_problem(tmp_path, edit, config):
    marks = np.arange(40) < 10, np.arange(40) < 13
    runs = [write_run(tmp_path / str(i), {"t": listed(8, edit)(each)}) for i, each in enumerate(marks)]
    result = row(*(edit_results(run, config) for run in runs))
    assert (result["n"], result["won"], result["merged"]["treated"]) == (40, 3, 280)
    assert (result["p"], result["verdict"]) == (pytest.approx(0.25), "no clear difference")
    assert "280 were merged" in compare_runs(*runs).to_text()


def test_listings_are_averaged_within_a_problem(tmp_path):
    made = listed(2)(np.zeros(40))[:41]
    made[40]["acc"] = 1.0
    run = write_run(tmp_path, {"t": made})
    assert row(run, run)["treated"] == pytest.approx(0.5 / 40)


@pytest.mark.parametrize(("edit", "config"), [(lambda line: None, configured()), (few_shot, FEW_SHOT)])
def test_one_problem_with_two_keys_is_refused(tmp_path, edit, config):
    made = listed(2, edit)(np.zeros(40))
    made[47]["target"] = made[47]["doc"]["answer"] = "8"
    run = edit_results(write_run(tmp_path, {"t": made}), config)
    with pytest.raises(R2TError, match="two keys: doc_id 7 and 47"):
        compare_runs(run, run)


def test_one_question_about_different_images_is_several_problems(tmp_path):
    def pictured(line):
        line["arguments"]["gen_args_0"]["arg_2"] = {"visual": [f"hash{line['doc_id'] % 80}"]}

    run = write_run(tmp_path, {"t": listed(3, pictured)(np.zeros(40))})
    assert row(run, run)["n"] == 80


def test_problems_that_differ_in_case_are_two(tmp_path):
    def find(line):
        line["doc"]["problem"] = line["arguments"]["gen_args_0"]["arg_0"] = f"Find {'Rr'[line['doc_id']]}."
        line["target"] = "1"

    run = write_run(tmp_path, {"t": lines(RIGHT[:2], find)})
    assert (row(run, run)["n"], row(run, run)["merged"]["treated"]) == (2, 0)


def test_one_question_on_different_passages_is_several_problems(tmp_path):
    def read(line):
        line["doc"] = {"question": "Is it true?", "passage": line["doc"]["prompt"]}
        line["target"] = "yes"

    run = write_run(tmp_path, {"t": lines(edit=read)})
    assert row(run, run)["n"] == 12


def test_repeats_among_images_count_once_if_either_run_shows_them(tmp_path):
    def pictured(name):
        return lambda line: line["arguments"]["gen_args_0"].update(arg_2={"visual": [name(line["doc_id"])]})

    hashed = write_run(tmp_path / "a", {"t": listed(2, pictured(lambda doc_id: doc_id % 40))(np.zeros(40))})
    by_address = write_run(tmp_path / "b", {"t": listed(2, pictured(hex))(np.ones(40))})
    assert (row(hashed, by_address)["n"], row(by_address, hashed)["lost"]) == (40, 40)


def test_problems_that_the_task_merged_are_counted_too(baseline, treated):
    assert row(baseline, edit_results(treated, configured(metadata={"merged_problems": 5})))["merged"]["treated"] == 5


@pytest.mark.parametrize(
    ("steps", "samples"),
    [
        (None, 1),
        ([{"function": "regex"}, {"function": "take_first"}], 1),
        ([{"function": "take_first_k", "k": 3}, {"function": "majority_vote"}, {"function": "take_first"}], 3),
        ([{"function": "majority_vote"}, {"function": "take_first"}], 4),
        ([{"function": "custom"}], 4),
    ],
)
def test_a_stock_task_has_the_samples_that_its_filter_keeps(tmp_path, steps, samples):
    def lengthen(line):
        as_stock_task(line)
        for index, generation in enumerate(line["generations"]):
            generation["tokens"] = index

    run = write_run(tmp_path, {"t": lines(np.ones((12, 4)), lengthen)})
    edit_results(run, configured(repeats=4, filter_list=steps and [{"name": "none", "filter": steps}]))
    result = row(run, run)
    assert (result["samples"]["treated"], result["tokens"]["treated"]) == (samples, (samples - 1) / 2)


def test_a_run_that_stopped_thinking_says_so(tmp_path):
    def one_in_four(line):
        line["generations"][0]["trace"] = "Hm." * (line["doc_id"] % 2)

    first = write_run(tmp_path / "a", {"t": lines()}, mode="reasoning")
    second = write_run(tmp_path / "b", {"t": lines(edit=one_in_four, trace="")}, mode="reasoning", primer="rotated")
    assert row(first, second)["traced"] == {"baseline": 1, "treated": 0.25}
    text = compare_runs(first, second).to_text()
    assert "100.0 / 25.0" in text
    assert "stopped thinking" in text


def test_a_primer_that_makes_a_base_model_think_gets_its_verdict(tmp_path):
    """Earlier releases recorded such a run as Reasoning."""
    first = write_run(tmp_path / "a", {"t": lines(WRONG, trace="")})
    second = write_run(tmp_path / "b", {"t": lines()}, mode="reasoning", mode_asked="base", primer="rotated")
    result = row(first, second)
    assert result["verdict"] == "better"
    assert result["notes"] == [
        "The model started thinking.",
        "Of the treated samples, 100.0% wrote a trace (against 0.0%).",
    ]


@pytest.mark.parametrize(
    ("answer", "logged", "share", "words"),
    [
        (r"\boxed{1}", {"finish_reason": "length"}, "truncated", "25.0% ran out of budget (against 0.0%)"),
        (r"\boxed{1}", {"forced": True}, "forced", "25.0% had their trace closed by force (against 0.0%)"),
        (" \n", {}, "empty", "25.0% gave an empty answer (against 0.0%)"),
        ("It is 1.", {}, "unboxed", "25.0% had no box (against 0.0%)"),
    ],
)
def test_outcomes_are_stated_beside_the_verdict(tmp_path, answer, logged, share, words):
    def one_in_four(line):
        if line["doc_id"] % 2:
            line["resps"][0][0] = answer
            line["generations"][0].update(logged)

    texts = {"preamble": r"Use \boxed{}. ", "answer": r"\boxed{1}"}
    first = write_run(tmp_path / "a", {"t": lines(WRONG, **texts)})
    result = row(first, write_run(tmp_path / "b", {"t": lines(RIGHT, one_in_four, **texts)}, primer="rotated"))
    assert (result["verdict"], result[share]) == ("better", {"baseline": 0, "treated": 0.25})
    assert words in result["notes"][0]


def test_a_task_that_asks_for_no_box_has_no_share_without_one(baseline, treated):
    assert row(baseline, treated)["unboxed"] == {"baseline": None, "treated": None}


def test_a_cap_on_the_rows_that_was_not_reached_is_not_reported(baseline, treated):
    edit_results(treated, r2t(max_pairs=1000, tasks={"t": {"tokens": 2, "truncated": 0, "traced": 1, "rows_used": 60}}))
    described = compare_runs(baseline, treated).treated.describe()
    assert "rows_used=60" in described
    assert "1000" not in described
    assert "max_pairs=60" in compare_runs(baseline, edit_results(treated, r2t(max_pairs=60))).treated.describe()


def test_halves_round_alike(tmp_path):
    runs = [write_run(tmp_path / str(right), {"t": lines(np.arange(80)[:, None] < right)}) for right in (44, 49)]
    assert re.search(r"(?s)55\.0 +61\.3 .* \+6\.3 \[", compare_runs(*runs).to_text())


@pytest.mark.parametrize(
    ("responses", "arguments", "traced"),
    [
        (["<think>a</think>b", "b"], {}, 0.5),
        (["b", "b"], {}, None),
        (["b", "b"], {"enable_thinking": False}, 0),
        (["<think>a", "b"], {"think_end_token": "</think>"}, None),
    ],
)
def test_a_stock_runs_traces_are_counted_only_where_they_show(tmp_path, responses, arguments, traced):
    run = write_run(tmp_path, {"t": lines(edit=lambda line: line.update(resps=[responses]))})
    edit_results(run, as_stock, model_args(**arguments))
    assert row(run, run)["traced"]["baseline"] == traced


def test_the_analysis_imports_nothing_heavy():
    code = "import sys, r2t_lmeval.analysis.compare, r2t_lmeval.analysis.report; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "lm_eval", "matplotlib", "scipy.stats"} & set(imported)


def test_a_partial_copy_of_a_benchmark_is_pointed_out(baseline, treated):
    metadata = {"data": {"problems": 12, "published_problems": 30}}
    for run in (baseline, treated):
        edit_results(run, lambda results: results["configs"]["t"].update(metadata=metadata))
    assert "12 problems and not the published 30" in row(baseline, treated)["notes"][0]
