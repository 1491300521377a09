"""Nothing that was generated is lost, or generated again without need."""

import dataclasses
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import tiny
from lm_eval.__main__ import cli_evaluate

from r2t_lmeval import R2TError, Rotation
from r2t_lmeval.engines.cache import Store
from r2t_lmeval.engines.identity import ModelInfo
from r2t_lmeval.method.pipeline import Progress

pytestmark = pytest.mark.usefixtures("quick_harness")
BASE = tiny.DEMO_ROTATIONS["base"]


@pytest.fixture
def lm_eval(monkeypatch):
    """Runs the `lm_eval` command in this process, without indexing lm-eval's own tasks."""
    from lm_eval.tasks import TaskManager

    create = TaskManager.__init__
    ours_alone = {"include_path": tiny.ROOT / "tasks", "include_defaults": False}
    monkeypatch.setattr(TaskManager, "__init__", lambda manager, **options: create(manager, **options | ours_alone))

    def run(output, model="hf-r2t", more="", flags=()):
        rotation = f",rotation={BASE}{more}" * (model == "hf-r2t")
        arguments = ["--model", model, "--model_args", f"pretrained={tiny.DEMO_MODEL}{rotation}", "--limit", "8"]
        arguments += ["--tasks", "r2t_custom", "--metadata", json.dumps({"problems": tiny.DEMO_PROBLEMS["sums"]})]
        arguments += ["--gen_kwargs", "max_gen_toks=20", "--device", "cpu", "--log_samples"]
        monkeypatch.setattr("sys.argv", ["lm_eval", *arguments, "--output_path", str(output), *map(str, flags)])
        cli_evaluate()

    return run


@pytest.mark.parametrize("model", ["hf-r2t", "hf"])
def test_an_output_folder_that_cannot_be_written_is_refused_before_generating(lm_eval, tmp_path, monkeypatch, model):
    monkeypatch.delattr("r2t_lmeval.engines.auto.AutoEngine.complete")
    monkeypatch.setattr("lm_eval.models.huggingface.HFLM._model_generate", None)
    (tmp_path / "file").touch()
    with pytest.raises(R2TError, match="Cannot write"):
        lm_eval(tmp_path / "file" / "out", model)


@pytest.mark.parametrize("broken", ["asdict", "sanitize_list"])
def test_a_failure_to_save_is_an_error_and_costs_no_generation(lm_eval, tmp_path, monkeypatch, broken):
    with monkeypatch.context() as patch, pytest.raises(R2TError, match="disk full"):
        patch.setattr(f"lm_eval.loggers.evaluation_tracker.{broken}", None)  # lm-eval swallows what this raises.
        lm_eval(tmp_path)
    for unfinished in tmp_path.glob("*/[rs]*_2*.json*"):
        unfinished.unlink()
    lm_eval(tmp_path)
    assert tiny.read_output(tmp_path)[0]["config"]["r2t"]["cached"] == 8


@pytest.fixture
def stopped(lm_eval, tmp_path, monkeypatch):
    """The output folder of a run that was stopped after five of its eight answers."""
    finish, finished = Progress.finish, []

    def finish_five(*arguments):
        finished.append(finish(*arguments))
        if len(finished) == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Progress, "finish", finish_five)
        lm_eval(tmp_path / "out")
    return tmp_path / "out"


def last_record(folder):
    return json.loads(max(folder.glob("*/results_*.json")).read_text())["config"]["r2t"]


@pytest.mark.parametrize(
    "flags",
    [
        ["--limit", 2],
        ["--metadata", json.dumps({"problems": tiny.DEMO_PROBLEMS["digits"]})],
        ["--gen_kwargs", "max_gen_toks=3"],
        ["--seed", 7],
        ["--seed", "0,1234,1234,7"],
        ["--model_args", json.dumps({"chat_template_args": {"reasoning_effort": "high"}})],
    ],
)
def test_another_run_in_the_same_folder_leaves_a_stopped_runs_answers(lm_eval, stopped, flags):
    lm_eval(stopped, flags=flags)
    lm_eval(stopped)
    assert last_record(stopped)["cached"] == 5
    assert not list(stopped.glob("*/.*"))


def test_a_stopped_runs_answers_go_into_a_cache_that_is_named_later(lm_eval, stopped, tmp_path):
    lm_eval(stopped, flags=["--use_cache", tmp_path / "cache"])
    lm_eval(tmp_path / "elsewhere", flags=["--use_cache", tmp_path / "cache"])
    assert (last_record(stopped)["cached"], last_record(tmp_path / "elsewhere")["cached"]) == (5, 8)
    assert not list(stopped.glob("*/.*"))


@pytest.mark.parametrize("more", ["", ",engine=generate", ",cache_tokens=4096"])
def test_a_stopped_run_resumes_without_use_cache_and_leaves_only_its_results(lm_eval, stopped, more):
    with tiny.generated() as requests:
        lm_eval(stopped, more=more)
    assert (last_record(stopped)["cached"], len(requests)) == (5, 3)
    assert sorted(file.name.partition("_")[0] for file in stopped.glob("*/*")) == ["results", "samples"]


def cached(tmp_path, rotation, model=tiny.DEMO_MODEL, **arguments):
    options = {"limit": 4, "gen_kwargs": {"max_gen_toks": 20}, "use_cache": str(tmp_path / "cache"), "device": "cpu"}
    results = tiny.evaluate("hf-r2t", model_args={"pretrained": model, "rotation": rotation, **arguments}, **options)
    return results["config"]["r2t"]["cached"]


def test_a_primer_is_keyed_by_what_determines_it(tmp_path):
    rotation = Rotation.load(BASE)
    provenance = rotation.provenance
    assert cached(tmp_path, rotation) == 0

    sources = [dataclasses.replace(source, label=f"new-{source.label}") for source in provenance.sources]
    renamed = dataclasses.replace(provenance, model="moved", settings="other", sources=sources)
    moved = str(shutil.copytree(tiny.DEMO_MODEL, tmp_path / "moved"))
    assert cached(tmp_path, dataclasses.replace(rotation, provenance=renamed), moved) == 4
    assert cached(tmp_path, rotation.select(tuple(reversed(range(len(rotation.inputs)))))) == 4

    rows = {source.label: rotation.benchmarks[source.benchmark] for source in provenance.sources}
    for label, expected in [("sums", 4), ("digits", 0)]:
        thinking = rotation.thinking.copy()
        thinking[rows[label]] += 1
        assert cached(tmp_path, dataclasses.replace(rotation, thinking=thinking)) == expected


def test_an_edited_function_never_gets_an_old_answer(tmp_path):
    counts = []
    for factor in (2, 2, 3):
        (tmp_path / "mine.py").write_text(f"def scaled(e_in, rotation):\n    return {factor} * rotation.apply(e_in)\n")
        counts.append(cached(tmp_path, BASE, primer=f"{tmp_path}/mine.py:scaled"))
    assert counts == [0, 4, 0]
    assert cached(tmp_path, BASE, scale=2) == 4  # The same vectors by another name.


def test_a_soft_primers_answers_are_found_on_a_device_that_rounds_otherwise(tmp_path, monkeypatch):
    assert cached(tmp_path, BASE, primer="soft") == 0
    mix = ModelInfo.mix_tokens
    monkeypatch.setattr(ModelInfo, "mix_tokens", lambda model, hidden: mix(model, hidden) * (1 + 1e-6))
    assert cached(tmp_path, BASE, primer="soft") == 4


@pytest.mark.parametrize("damage", [b"garbage", None, "text"])
def test_a_damaged_entry_alone_is_made_again(tmp_path, damage):
    assert cached(tmp_path, "none") == 0
    with closing(sqlite3.connect(tmp_path / "cache_rank0.db")) as database, database:
        database.execute("UPDATE r2t_v2 SET value = ? WHERE rowid = 1", (damage,))
    assert [cached(tmp_path, "none") for _ in range(2)] == [3, 4]


def test_a_file_with_a_damaged_page_keeps_its_other_entries_and_takes_new_ones(tmp_path):
    store, entries = Store.for_rank(tmp_path / "cache", 0), {f"key {n}": list(range(n, n + 300)) for n in range(200)}
    for key, value in entries.items():
        store.put(key, value)
    store.flush()
    with Path(store.path).open("r+b") as file:
        file.seek(4096 * 20)
        file.write(b"\xff" * 4096)
    store = Store.for_rank(tmp_path / "cache", 0)
    lost = entries.keys() - store.get(entries).keys()
    assert 0 < len(lost) < 20
    for key in lost:
        store.put(key, entries[key])
    store.flush()
    assert store.get(entries) == entries
