"""What a study says before it runs, and while it does."""

import os
import re
import subprocess
from types import SimpleNamespace

import pytest
import tiny
from studies import PROBLEMS, cells_of, no_report, output_of, run_study  # noqa: F401

from r2t_lmeval.analysis.statistics import detectable_effects
from r2t_lmeval.study.run import StudyProgress

pytestmark = pytest.mark.usefixtures("quick_harness")


def test_a_dry_run_adds_up_the_papers_figures_and_stated_assumptions(tmp_path, capsys):
    tasks = [{"problems": tiny.DEMO_PROBLEMS["sums"], "repeats": 5}, {"problems": tiny.DEMO_PROBLEMS["digits"]}]
    tasks.append({"problems": tiny.DEMO_PROBLEMS["balances"], "eval": False})
    paper = {"sums": {"base": {"tokens": 2000}}}
    budgets = {"gen_kwargs": None, "reasoning_gen_kwargs": {"max_gen_toks": 7000}}
    assert run_study(tmp_path, "--dry-run", tasks=tasks, paper=paper, rotation=None, limit=None, **budgets) == 0
    plan = capsys.readouterr().out
    assert "on cpu (" in plan
    assert "sums: 40 problems x 5, of 2,000 tokens (as in the paper)" in plan
    assert "digits: 40 problems x 1, of 1,000 tokens (assumed)" in plan
    assert "4 cells, 480 answers, about 1.5 million tokens" in plan  # 2 x (400,000 + 40,000) + 90 x 7,000.
    assert detectable_effects({"sums": (40, 5), "digits": (40, 1)}).to_text() in plan


@pytest.mark.usefixtures("no_report")
def test_a_dry_run_takes_lengths_from_what_is_finished_and_a_run_shows_one_bar(tmp_path, capsys):
    assert run_study(tmp_path) == 0
    shown = capsys.readouterr().err
    lengths = [output_of(tmp_path, name)[0]["results"]["r2t_custom"]["tokens,none"] for name in cells_of(tmp_path)]
    done, total = re.findall(r"([\d.]+) of about ([\d.]+) tokens, \S+ left", shown)[-1]
    assert float(done) == float(total) == PROBLEMS * sum(lengths)
    assert "Generating" not in shown
    assert run_study(tmp_path, "--dry-run", repeats=8) == 0
    assert f"4 problems x 8, of {lengths[0]:.0f} tokens (as measured in this folder)" in capsys.readouterr().out


def test_a_finished_job_corrects_what_is_expected_of_its_kind():
    progress = StudyProgress()
    for key, kind in [("baseline", "sums"), ("R2T", "sums"), ("other", "digits")]:
        progress.expect(key, kind, 2, 100)
    with progress.running("baseline", "", processes=1):
        progress.advance(20)
        assert progress.tokens_left() == 580
        for length in (5, 15):
            progress.finish(None, SimpleNamespace(tokens=[0] * length))
    with progress.running("R2T", "", processes=1):
        assert progress.tokens_left() == 2 * 10 + 2 * 100
        progress.advance(1000)
        assert progress.tokens_left() > 2 * 100


def test_the_bar_moves_while_prompts_are_read(capsys):
    progress = StudyProgress()
    progress.expect("baseline", "sums", 2, 100)
    progress.read(1000)
    with progress.running("baseline", "sums, Base", processes=1):
        progress.read(234)
        progress.close()
    assert re.search(r"0.00 of about 200 tokens, . left: sums, Base; 1,234 read", capsys.readouterr().err)


def test_tasks_can_be_named_and_have_metadata_of_their_own(tmp_path, capsys):
    (tmp_path / "p.csv").write_text("first,other,key\n1+1,2+2,2\n1+2,2+3,3\n")
    tasks = [
        {"problems": "p.csv", "metadata": {"problem_column": name, "answer_column": "key"}}
        for name in ("first", "other")
    ]
    assert run_study(tmp_path, "--dry-run", tasks=tasks) == 1
    assert "a `name` of its own" in capsys.readouterr().err
    assert run_study(tmp_path, "--dry-run", tasks=[tasks[0], tasks[1] | {"name": "../up"}]) == 1
    assert "must suit a folder" in capsys.readouterr().err
    assert run_study(tmp_path, "--dry-run", tasks=[tasks[0], tasks[1] | {"name": "second"}]) == 0
    assert re.findall(r"(\w+): 2 problems", capsys.readouterr().out) == ["p", "second"]


def test_a_data_set_on_the_hub_is_no_path(tmp_path, capsys, monkeypatch):
    import datasets

    asked = []

    def load_dataset(name, *config, **options):
        asked.append((name, options["split"]))
        return datasets.Dataset.from_list([{"question": f"{n}+1", "answer": str(n + 1)} for n in range(3)])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert run_study(tmp_path, "--dry-run", tasks=[{"problems": "hf://me/adding", "metadata": {"split": "dev"}}]) == 0
    assert asked == [("me/adding", "dev")]
    assert "adding: 3 problems" in capsys.readouterr().out


@pytest.mark.slow
def test_the_terminal_gets_the_plan_the_bar_and_the_conclusion_alone(tmp_path):
    assert run_study(tmp_path, "--dry-run") == 0
    done = tiny.run("r2t", "study", "recipe.yaml", "--output", "out", cwd=tmp_path)
    assert done.stdout.count("\nBase+R2T ") == 1
    assert "In Base mode, R2T" in done.stdout
    lines = [line for line in done.stderr.splitlines() if line.strip()]
    assert [
        line for line in lines if not re.match(r"Study recipe|  |\s*\d+%\||Loading weights|Probing|\x1b", line)
    ] == []


def test_a_reader_that_has_gone_gets_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    for arguments in (["inspect", tiny.DEMO_ROTATIONS["base"]], ["--help"]):
        done = subprocess.run(tiny.command("r2t", *arguments), stdout=writing, stderr=subprocess.PIPE)
        assert done.stderr == b""
    os.close(writing)
