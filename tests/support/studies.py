"""Short ways to run small studies of the demo model."""

import dataclasses
import json
from contextlib import contextmanager
from unittest import mock

import pytest
import tiny

from r2t_lmeval.analysis.manifest import Manifest
from r2t_lmeval.cli import main
from r2t_lmeval.engines.auto import AutoEngine
from r2t_lmeval.method import probe

PROBLEMS = 4
ONE_FILE = {
    "model": tiny.DEMO_MODEL,
    "modes": ["base"],
    "rotation": tiny.DEMO_ROTATIONS["base"],
    "tasks": [{"problems": tiny.DEMO_PROBLEMS["sums"]}],
    "limit": PROBLEMS,
    "gen_kwargs": {"max_gen_toks": 100},
}


def run_study(folder, *flags, **changes):
    """Run ONE_FILE with `changes`, of which None drops a key, into folder/out. Gives the exit status."""
    (folder / "recipe.yaml").write_text(json.dumps(ONE_FILE | changes, default=str))
    arguments = [folder / "recipe.yaml", "--output", folder / "out", "--device", "cpu", *flags]
    return main(["study", *map(str, arguments)])


def cells_of(folder):
    """The cells of a study of one task in one mode, by condition."""
    return {cell.condition: cell for cell in Manifest.load(folder / "out").cells}


def output_of(folder, condition):
    return tiny.read_output(folder / "out" / cells_of(folder)[condition].folder)


@contextmanager
def probe_finds(verdict):
    """Changes what the probe finds of each method by the fields in `verdict(spec)`. Collects the specs judged."""
    judge, specs = probe._judge, []

    def judge_otherwise(pipeline, builder, cases):
        specs.append(builder.spec)
        return dataclasses.replace(judge(pipeline, builder, cases), **verdict(builder.spec))

    with mock.patch.object(probe, "_judge", judge_otherwise):
        yield specs


@contextmanager
def capable_model():
    """Scripts right answers, with a trace in Reasoning mode alone. To random weights any script looks derailed."""
    modes = []

    def reply(prompt, delimiters):
        text = tiny.right_answer(prompt, delimiters)
        return text if modes[-1] == "reasoning" else text.partition(delimiters.closer)[2]

    with tiny.scripted(reply), probe_finds(lambda spec: {"derailed": False}):
        complete = AutoEngine.complete

        def note_mode(engine, requests, *arguments):
            modes.append("reasoning" if requests[0].rules.thinking else "base")
            complete(engine, requests, *arguments)

        with mock.patch.object(AutoEngine, "complete", note_mode):
            yield


@pytest.fixture
def no_report(monkeypatch):
    """Drawing a report's figures takes longer than these studies."""
    monkeypatch.setattr("r2t_lmeval.study.run.write_report", lambda folder: "")
