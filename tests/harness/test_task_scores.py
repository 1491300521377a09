"""What the r2t tasks report and record, through lm-eval."""

import itertools
import json
import shutil
from collections import Counter
from statistics import fmean

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table

from r2t_lmeval import R2TError
from r2t_lmeval.engines.settings import CURVE_BUDGETS
from r2t_lmeval.harness import task
from r2t_lmeval.scoring.equivalence import group_votes, majority_score

pytestmark = pytest.mark.usefixtures("quick_harness")
MISGRADED = [
    json.loads(line) for path in tiny.FIXTURES.glob("misgraded*.jsonl") for line in path.read_bytes().splitlines()
]


class Replay(LM):
    """Gives the replies in turn."""

    def __init__(self, replies):
        super().__init__()
        self._replies = itertools.cycle(replies)

    def generate_until(self, requests):
        return [next(self._replies) for _ in requests]

    loglikelihood = loglikelihood_rolling = None


def load(name="r2t_custom", **metadata):
    metadata = {"problems": tiny.DEMO_PROBLEMS["sums"]} | metadata
    manager = TaskManager(include_path=tiny.ROOT / "tasks", include_defaults=False, metadata=metadata)
    return manager.load(name)["tasks"][name]


def write_problems(path, rows):
    path.write_text("".join(json.dumps({"problem": problem, "answer": key}) + "\n" for problem, key in rows))
    return str(path)


@pytest.fixture
def made_up_data(tmp_path, monkeypatch):
    monkeypatch.setenv("R2T_DATA", str(tiny.write_benchmarks(tmp_path / "data")))


def test_the_known_misgraded_responses_get_the_right_verdict(made_up_data):
    tasks = {name: load(name) for name in {case["task"] for case in MISGRADED}}
    groups = {"subject": "logic", "level": 1}
    wrong = [
        case
        for case in MISGRADED
        if tasks[case["task"]].process_results(case | groups, [case["response"]])["acc"] != case["correct"]
    ]
    assert not wrong


def test_repeats_give_pass_and_majority_and_each_sample_logs_what_was_extracted(tmp_path):
    problems = write_problems(tmp_path / "p.jsonl", [("a", "1/2"), ("b", "7"), ("c", "9"), ("d", "3")])
    replies = [r"\boxed{7}", r"\boxed{0.5}", r"The answer is $\frac12$.", r"\boxed{9}", "<think>7"]
    results = tiny.evaluate(Replay(replies), metadata={"problems": problems, "repeats": 5})
    scores = results["results"]["r2t_custom"]
    assert [scores[f"{name},none"] for name in ("acc", "pass@5", "maj@5")] == pytest.approx([0.2, 0.75, 0.25])
    assert scores["pass@5_stderr,none"] == pytest.approx(0.25)
    assert results["higher_is_better"]["r2t_custom"]["maj@5"]
    generations = results["samples"]["r2t_custom"][0]["generations"]
    assert [generation["extracted"] for generation in generations] == ["7", "0.5", r"$\frac12$.", "9", ""]
    assert [generation["vote"] for generation in generations] == [0, 1, 1, 2, None]


def test_one_sample_gives_neither():
    results = tiny.evaluate(Replay(["1"]), limit=2)
    assert not [name for name in results["results"]["r2t_custom"] if "@" in name]


@pytest.mark.parametrize(
    ("answers", "verdicts", "score"),
    [
        (["1", "2"], [1, 0], 0.5),
        (["", "", "1"], [0, 0, 1], 1),
        (["", ""], [0, 0], 0),
        (["(x+1)^2", "x^2+2x+1", "y", "Y"], [0, 0, 1, 0], 0),
        ([r"\sqrt{8}", r"2\sqrt2", "x = 3", r"3\text{ cm}", "5"], [1, 1, 0, 0, 0], 0.5),
        ([r"\frac{\sqrt4}{4}", "0.5", "2, 3"], [1, 1, 0], 1),
        (["2, 3", "3, 2", "(2, 3)"], [0, 0, 1], 0),
        (["x=1, y=2", "x=2, y=1", "x=3, y=3"], [1, 0, 0], 1 / 3),
        (["0.5", r"50\%", "7"], [1, 1, 0], 1),
        ([r"50\%", "0.5", "50", "7", "7"], [1, 1, 0, 0, 0], 0.5),
        (["2.831", "2.832", "5", "5"], [1, 1, 0, 0], 0),
    ],
)
def test_votes_are_counted_by_value_and_without_the_key(answers, verdicts, score):
    assert majority_score(group_votes(answers), verdicts) == score


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(st.sampled_from("123"), min_size=1, max_size=5))
def test_a_tie_scores_the_mean_over_every_order_of_breaking_it(answers):
    winners = [Counter(order).most_common(1)[0][0] for order in itertools.permutations(answers)]
    verdicts = [int(answer == "1") for answer in answers]
    assert majority_score(group_votes(answers), verdicts) == pytest.approx(fmean(winner == "1" for winner in winners))


def test_repeated_problems_count_once_and_the_results_say_what_was_loaded(tmp_path):
    rows = [("a", "1"), ("b", "2")]
    repeated = write_problems(tmp_path / "repeated.jsonl", rows * 4)
    results = tiny.evaluate(Replay(["1"]), metadata={"problems": repeated})
    recorded = results["configs"]["r2t_custom"]["metadata"]
    clean = load(problems=write_problems(tmp_path / "clean.jsonl", rows)).config.metadata
    assert (results["n-samples"]["r2t_custom"]["effective"], recorded["merged_problems"]) == (2, 6)
    assert recorded["data"] == clean["data"] | {"source": repeated}
    assert recorded["grader"] == clean["grader"]
    assert load().config.metadata["data"]["digest"] != clean["data"]["digest"]


def test_rows_that_were_left_out_are_counted_in_the_results_label(tmp_path):
    problems = write_problems(tmp_path / "p.jsonl", [("a", "1"), ("b", ""), ("c", "3")])
    results = tiny.evaluate(Replay(["1"]), metadata={"problems": problems})
    assert "r2t_custom (1 of 3 rows left out)" in make_table(results)
    assert results["configs"]["r2t_custom"]["metadata"]["left_out_rows"] == 1
    assert results["results"]["r2t_custom"]["acc,none"] == 0.5


def test_a_partial_copy_of_a_benchmark_is_labelled_in_the_results(made_up_data):
    results = tiny.evaluate(Replay(["7"]), ["r2t_aime25"])
    assert "r2t_aime25 (2 problems, not the published 30)" in make_table(results)
    data = results["configs"]["r2t_aime25"]["metadata"]["data"]
    assert (data["problems"], data["published_problems"]) == (2, 30)


def test_a_tolerance_reaches_the_grader_and_its_identity():
    strict, tolerant = load(), load(tolerance=0.05)
    assert [each.process_results({"answer": "100"}, ["103"])["acc"] for each in (strict, tolerant)] == [0, 1]
    assert strict.scoring_identity() != tolerant.scoring_identity()


def test_the_identity_follows_the_graders_code_and_libraries(tmp_path, monkeypatch):
    def identity():
        return load().scoring_identity()

    monkeypatch.setattr(task, "_code_digest", task._code_digest.__wrapped__)
    identities = [identity()]
    copy = shutil.copytree(task.PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("demo", "*.pyc"))
    monkeypatch.setattr(task, "PACKAGE", copy)
    assert identity() == identities[0]
    for name in ("scoring/units.py", "harness/answers.py", "harness/task.py", "engines/delimiters.py"):
        (copy / name).write_text((copy / name).read_text() + "CHANGED = True\n")
        identities.append(identity())
    monkeypatch.setattr(task, "version", lambda library: "99")
    identities.append(identity())
    assert len(set(identities)) == len(identities)


@pytest.mark.parametrize(
    ("key", "meant"), [("tolerence", "tolerance"), ("question_column", "_column"), ("splits", "split")]
)
def test_a_misspelt_setting_is_refused(key, meant):
    with pytest.raises(R2TError, match=f"Did you mean '\\w*{meant}'"):
        load(**{key: "1"})


def test_the_models_arguments_are_not_taken_for_settings():
    arguments = dict.fromkeys(
        ("revision", "seed", "probe", "peft_config", "pretrained", "hf_config", "answer_text"), "x"
    )
    assert len(load(**arguments).eval_docs) == 40


def test_the_logged_budgets_are_those_at_which_a_real_run_is_right(checkpoint, tmp_path):
    problems = write_problems(tmp_path / "p.jsonl", [("a", "7")])
    model = tiny.load(checkpoint("qwen3"))

    def reply(prompt, delimiters):
        return f"{delimiters.opener}hmm{delimiters.closer}So \\boxed{{7}}. {'Or not. ' * 6}Final answer: 8"

    def run(budget):
        with tiny.scripted(reply):
            results = tiny.evaluate(model, metadata={"problems": problems}, gen_kwargs={"max_gen_toks": budget})
        return results["samples"]["r2t_custom"][0]["generations"][0]

    whole = run(200)
    right = [budget for budget in CURVE_BUDGETS if budget < whole["tokens"] and run(budget)["acc"]]
    assert right
    assert (whole["acc"], whole["right_when_cut"]) == (0, right)
