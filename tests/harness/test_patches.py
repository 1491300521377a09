"""What each patch assumes of lm-eval. A new release of it that breaks one should fail here first."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
import tiny
from lm_eval import evaluator
from lm_eval.api.model import CachingLM
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager
from offline_dummy import OfflineDummy

from r2t_lmeval import R2TError
from r2t_lmeval.harness import patches

pytestmark = pytest.mark.usefixtures("quick_harness")


def load_task(name="r2t_custom", include_path=tiny.ROOT / "tasks"):
    metadata = {"problems": tiny.DEMO_PROBLEMS["sums"]}
    return TaskManager(include_path=include_path, include_defaults=False, metadata=metadata).load([name])


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["", "sys.meta_path[:] = [f for f in sys.meta_path if 'r2t' not in str(f)]"])
def test_evaluate_is_supervised_although_it_was_imported_first(hook, tmp_path):
    """The second case is a notebook in which the start-up hook never ran."""
    edited = Path(tiny.DEMO_PROBLEMS["sums"]).read_text() + '{"problem": "Compute 1+1", "answer": 2}\n'
    (tmp_path / "edited.jsonl").write_text(edited)
    code = f"""
import sys
{hook}
from lm_eval import evaluate
from lm_eval.tasks import TaskManager
from r2t_lmeval.harness.model import R2TLM
model = R2TLM({tiny.DEMO_MODEL!r}, rotation={tiny.DEMO_ROTATIONS["base"]!r}, device="cpu")
tasks = {str(tiny.ROOT / "tasks")!r}
manager = TaskManager(include_path=tasks, include_defaults=False, metadata={{"problems": "edited.jsonl"}})
evaluate(lm=model, task_dict=manager.load(["r2t_custom"]), limit=1)
print(model.run_info()["r2t"]["tasks"]["r2t_custom"]["rows_left_out"])
"""
    assert tiny.run("python", "-c", code, cwd=tmp_path).stdout.split()[-1] == "30"


def test_the_older_form_of_a_task_dict_is_supervised_too():
    model = tiny.load(tiny.DEMO_MODEL)
    with mock.patch.object(model, "begin_run", wraps=model.begin_run) as begin_run:
        evaluator.evaluate(lm=model, task_dict=load_task()["tasks"], limit=1)
    assert list(begin_run.call_args.args[0]) == ["r2t_custom"]


def test_gen_kwargs_are_told_from_the_tasks_own(stock_tasks):
    task = load_task("local_gen", stock_tasks)["tasks"]["local_gen"]
    assert patches.cli_gen_kwargs(task) == {}
    tiny.evaluate(OfflineDummy(), [task], gen_kwargs="max_new_tokens=7", limit=1)
    assert patches.cli_gen_kwargs(task) == {"max_new_tokens": 7}


def test_the_stock_cache_is_neither_read_nor_written_once_bypassed(tmp_path):
    requests, model = tiny.instances(["a", "b"]), OfflineDummy()
    caching = CachingLM(model, str(tmp_path / "cache.db"))
    caching.generate_until(requests[:1])
    assert patches.bypass_stock_cache(caching.dbdict) == tmp_path / "cache.db"
    model.generate_until = lambda requests: ["new"] * len(requests)
    assert caching.generate_until(requests) == ["new", "new"]
    with closing(sqlite3.connect(tmp_path / "cache.db")) as database:
        assert database.execute("SELECT count(*) FROM unnamed").fetchone() == (1,)


@pytest.mark.parametrize("output", ["folder", "folder/named.json"])
def test_saving_is_followed_to_its_files(tmp_path, output, monkeypatch):
    tracker, saved, files = EvaluationTracker(output_path=str(tmp_path / output)), [], []
    results = tiny.evaluate(OfflineDummy(), evaluation_tracker=tracker, limit=2)
    samples = results.pop("samples")
    monkeypatch.setattr(patches, "samples_actions", [lambda file, _: files.append(file)])
    patches.insist_on_saving(tracker, lambda: saved.append(True))
    tracker.save_results_aggregated(results, samples)
    assert not saved
    tracker.save_results_samples("r2t_custom", samples["r2t_custom"])
    assert saved
    assert files == list(tmp_path.rglob("samples_*.jsonl"))


def test_a_run_with_nothing_of_ours_in_it_is_left_alone(stock_tasks, tmp_path):
    (tmp_path / "file").touch()
    tracker = EvaluationTracker(output_path=str(tmp_path / "file" / "out"))
    results = tiny.evaluate(
        OfflineDummy(), ["local_gen"], include_path=stock_tasks, evaluation_tracker=tracker, limit=1
    )
    tracker.save_results_aggregated(results)  # It fails, and stock only logs that.
    assert "generations" not in results["samples"]["local_gen"][0]
    assert "model_weights" not in results["config"]


def test_the_machine_is_described_once_and_git_is_not_run(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with mock.patch.object(evaluator, "add_env_info", side_effect=lambda into: into.update(machine=1)) as describe:
        with patches.environment_described_once():
            runs = [tiny.evaluate(OfflineDummy(), limit=1) for _ in range(2)]
        assert evaluator.add_env_info is describe
    assert ([run["machine"] for run in runs], describe.call_count) == ([1, 1], 1)
    assert "fatal" not in capfd.readouterr().err


def test_our_errors_end_on_their_message_alone(capsys):
    import sys

    sys.excepthook(R2TError, R2TError("the cure"), None)
    assert capsys.readouterr().err == "error: the cure\n"


def test_stock_and_our_model_record_the_same_weights(checkpoint):
    def weights(model, path, **arguments):
        options = {"model_args": {"pretrained": path, **arguments}, "gen_kwargs": {"max_gen_toks": 1}, "limit": 1}
        return json.dumps(tiny.evaluate(model, device="cpu", **options)["config"]["model_weights"])

    ours = weights("hf-r2t", checkpoint("qwen3"), rotation="none", dtype="bfloat16")
    assert ours == weights("hf", checkpoint("qwen3")) != weights("hf", checkpoint("qwen3", seed=1))


def test_a_stock_models_results_list_only_the_metrics_that_its_samples_have():
    """The Weights & Biases logger reads each listed metric from every sample."""
    results = tiny.evaluate(OfflineDummy(), limit=1)
    assert [entry["metric"] for entry in results["configs"]["r2t_custom"]["metric_list"]] == ["acc"]
    assert "tokens" in str(tiny.evaluate(tiny.load(tiny.DEMO_MODEL), limit=1)["configs"]["r2t_custom"]["metric_list"])
