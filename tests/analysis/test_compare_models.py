"""`r2t compare` on what lm-eval and the demo model really write."""

import json
import shutil
import sys

import pandas as pd
import pytest
import tiny

from r2t_lmeval import load
from r2t_lmeval.cli import main

pytestmark = pytest.mark.slow

PRIMED = f"rotation={tiny.DEMO_ROTATIONS['reasoning']}"
CUT = "think_end_token=</think>"


@pytest.fixture
def lm_eval(tmp_path, monkeypatch, quick_harness):
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.tasks import TaskManager

    def without_lm_evals_own_tasks(include_path=None, **options):
        return TaskManager(include_path=tiny.ROOT / "tasks", include_defaults=False, **options)

    monkeypatch.setattr("lm_eval.tasks.TaskManager", without_lm_evals_own_tasks)

    def run(name, model, arguments, *flags, pretrained=tiny.DEMO_MODEL):
        model_args = f"pretrained={pretrained},dtype=float32,{arguments}"
        words = ["lm_eval", "--model", model, "--model_args", model_args, "--device", "cpu", "--batch_size", "16"]
        words += ["--apply_chat_template", "--log_samples", "--output_path", tmp_path / name, *flags]
        monkeypatch.setattr(sys, "argv", [str(word) for word in words])
        cli_evaluate()
        return tmp_path / name

    return run


@pytest.fixture
def compare(capsys):
    def run(baseline, treated):
        capsys.readouterr()
        assert main(["compare", str(baseline), str(treated), "--json"]) == 0
        (row,) = json.loads(capsys.readouterr().out)["tasks"].values()
        return row, [confound["summary"] for confound in row["confounds"]]

    return run


def test_stock_hf_is_a_baseline_on_our_tasks_until_its_weights_change(lm_eval, compare, tmp_path):
    from safetensors.torch import load_file, save_file

    flags = ["--tasks", "r2t_custom", "--metadata", json.dumps({"problems": tiny.DEMO_PROBLEMS["sums"]})]
    flags += ["--limit", "12", "--gen_kwargs", "max_gen_toks=60"]
    copy = shutil.copytree(tiny.DEMO_MODEL, tmp_path / "copy")
    ours = lm_eval("ours", "hf-r2t", PRIMED, *flags, pretrained=copy)
    for name, arguments in [("whole", "max_length=512"), ("cut", CUT)]:
        row, confounds = compare(lm_eval(name, "hf", arguments, *flags), ours)
        assert 0 < row["truncated"]["treated"] < 1
        assert (row["verdict"], confounds) == ("no clear difference", [])

    weights = load_file(copy / "model.safetensors")
    save_file({name: 1.05 * tensor for name, tensor in weights.items()}, copy / "model.safetensors")
    assert compare(lm_eval("replaced", "hf-r2t", "rotation=none", *flags, pretrained=copy), ours)[1] == [
        "models differ"
    ]


def test_a_stock_task_with_repeated_problems_and_samples(lm_eval, compare, tmp_path):
    rows = [json.loads(line) for line in (tiny.DEMO / "problems/sums.jsonl").read_text().splitlines()[:4]] * 3
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row | {"id": i}) + "\n" for i, row in enumerate(rows)))

    def flags(pattern):
        task = {
            "task": "mine",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}, "cache_dir": str(tmp_path)},
            "test_split": "test",
            "doc_to_text": "problem",
            "doc_to_target": "{{answer}}",
            "repeats": 2,
            "generation_kwargs": {"until": []},
            "filter_list": [
                {"name": "box", "filter": [{"function": "regex", "regex_pattern": pattern}, {"function": "take_first"}]}
            ],
            "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
        }
        (tmp_path / "mine.yaml").write_text(json.dumps(task))
        return "--tasks", tmp_path / "mine.yaml", "--gen_kwargs", "max_gen_toks=128"

    ours = lm_eval("ours", "hf-r2t", PRIMED, *flags(r"(\d+)"))
    row, confounds = compare(lm_eval("stock", "hf", CUT, *flags(r"(\d+)")), ours)
    assert (row["n"], row["merged"]["treated"], row["samples"]["treated"], confounds) == (4, 8, 1, [])
    assert compare(lm_eval("filtered", "hf-r2t", "rotation=none", *flags(r"(\d)")), ours)[1] == ["grading differs"]


SUMS = ["--tasks", "r2t_custom", "--metadata", json.dumps({"problems": tiny.DEMO_PROBLEMS["sums"]}), "--limit", "12"]


def test_another_config_is_another_model(lm_eval, compare):
    flags = [*SUMS, "--gen_kwargs", "max_gen_toks=8"]
    changed = lm_eval("changed", "hf-r2t", "rotation=none,rms_norm_eps=0.01", *flags)
    row, confounds = compare(changed, lm_eval("primed", "hf-r2t", PRIMED, *flags))
    assert confounds == ["models differ"]
    assert "rms_norm_eps is 0.01" in row["confounds"][0]["detail"]


def test_a_point_of_the_budget_curve_is_a_real_run_at_that_budget(lm_eval, tmp_path):
    whole, cut = (lm_eval(str(n), "hf-r2t", PRIMED, *SUMS, "--gen_kwargs", f"max_gen_toks={n}") for n in (128, 64))
    assert main(["report", str(whole), "--output", str(tmp_path / "report")]) == 0
    point = pd.read_csv(tmp_path / "report/figures/budget.csv").set_index("budget").loc[64]
    assert (point["condition"], point["exact"]) == ("R2T", True)
    assert 0 < point["score"] == pytest.approx(load(cut)["score"].mean())
    assert point["score"] < load(whole)["score"].mean()
