"""Made-up runs of one task, `t`, and ways to edit and compare them."""

import json

import numpy as np

from benchmarks.synthetic_runs import sample_lines, write_run
from r2t_lmeval.analysis.compare import compare_runs

WRONG, RIGHT = np.zeros((12, 2)), np.ones((12, 2))


def lines(correct=RIGHT, edit=lambda line: None, **texts):
    made = list(sample_lines(correct, **texts))
    for line in made:
        edit(line)
    return made


def all_wrong(tmp_path):
    return write_run(tmp_path / "baseline", {"t": lines(WRONG)})


def all_right(tmp_path):
    return write_run(tmp_path / "treated", {"t": lines(RIGHT)}, primer="rotated")


def edit_results(path, *edits):
    results = json.loads(path.read_text())
    for edit in edits:
        edit(results)
    path.write_text(json.dumps(results))
    return path


def as_stock(results):
    del results["config"]["r2t"]
    results["config"]["model"] = "hf"
    results["chat_template"] = "a template"


def model_args(**values):
    return lambda results: results["config"]["model_args"].update(values)


def requested(**values):
    return lambda results: results["configs"]["t"]["generation_kwargs"].update(values)


def recorded(**values):
    return lambda results: results["config"]["r2t"]["sampling"]["t"].update(values)


def without_top_k(results):
    del results["configs"]["t"]["generation_kwargs"]["top_k"]


def row(baseline, treated, metric=None, task="t", treatment=()):
    return json.loads(compare_runs(baseline, treated, metric, treatment).to_json())["tasks"][task]


def confounds(baseline, treated):
    result = row(baseline, treated)
    assert (result["verdict"] is None) == bool(result["confounds"])
    return [confound["summary"] for confound in result["confounds"]]


def configured(**values):
    return lambda results: results["configs"]["t"].update(values)


def r2t(**values):
    return lambda results: results["config"]["r2t"].update(values)


def identity(**values):
    return lambda results: results["config"]["model_identity"].update(values)


def weights(digest):
    """As an older run, which has no more of its model's identity than this."""
    return lambda results: results["config"].update(model_weights=digest, model_identity=None)


def as_stock_task(line):
    for generation in line["generations"]:
        del generation["acc"]
