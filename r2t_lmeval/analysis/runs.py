"""Finding one run in an lm-eval output folder, and checking that it is whole."""

import json
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from r2t_lmeval.analysis.excerpts import excerpt_length
from r2t_lmeval.analysis.identity import TaskConfig, first_listings
from r2t_lmeval.analysis.run_setup import Setup
from r2t_lmeval.analysis.samples import MALFORMED, RERUN, LoggedProblem, is_generative, read_problems
from r2t_lmeval.errors import R2TError
from r2t_lmeval.files import MEGABYTE, read_text
from r2t_lmeval.harness.record import RunRecord

RESULTS_LIMIT = 256 * MEGABYTE
# `--output_path NAME.json` writes NAME_DATE.json in place of results_DATE.json.
_RESULTS_NAME = re.compile(r"results_.+\.json|.+_\d{4}-\d\d-\d\dT[\d.-]+\.json")


@dataclass(frozen=True)
class Metric:
    name: str
    filter: str

    def __str__(self) -> str:
        return f"{self.name},{self.filter}"


@dataclass(frozen=True, eq=False)
class TaskRun:
    name: str
    setup: Setup
    config: TaskConfig
    reported: dict[Metric, object]  # lm-eval's own aggregates.
    higher_is_better: dict[str, bool | None]
    samples_path: Path
    by_filter: dict[str, dict[int, LoggedProblem]]

    @property
    def generative(self) -> bool:
        return is_generative(self.config)

    @property
    def problems(self) -> dict[int, LoggedProblem]:
        """By doc_id, under the first filter. Only the metrics differ between filters."""
        return next(iter(self.by_filter.values()))

    @property
    def graded_by_us(self) -> bool:
        return any(problem.graded_by_us for problem in self.problems.values())

    @cached_property
    def shows_delimiters(self) -> bool:
        markers = (problem.markers for problem in self.problems.values())
        return any(each.prompt_ends_open or each.opened or each.closed for each in markers)

    @property
    def metadata(self) -> dict[str, Any]:
        return self.config.get("metadata") or {}

    @cached_property
    def first_listings(self) -> dict[int, int]:
        """For each doc_id, that of the first listing of the same problem."""
        return first_listings({doc_id: problem.identity for doc_id, problem in self.problems.items()}, self.name)

    def samples(self, metric: Metric) -> int:
        return max(problem.samples for problem in self.by_filter[metric.filter].values())

    def metric_entry(self, metric: Metric) -> dict[str, object]:
        entries = self.config.get("metric_list") or []
        return next((entry for entry in entries if entry.get("metric") == metric.name), {})

    def aggregation(self, metric: Metric) -> object:
        return self.metric_entry(metric).get("aggregation")

    def values(self, metric: Metric) -> dict[int, float]:
        """The numbers of the problems that have this metric, by doc_id; nothing if any of them is not a number."""
        return self._values.get(metric, {})

    @cached_property
    def _values(self) -> dict[Metric, dict[int, float]]:
        by_metric = {}
        for metric in self.reported:
            problems = self.by_filter.get(metric.filter, {})
            logged = {key: each.metrics[metric.name] for key, each in problems.items() if metric.name in each.metrics}
            numbers = {key: value for key, value in logged.items() if value is not None}
            by_metric[metric] = numbers if len(numbers) == len(logged) else {}
        return by_metric

    def is_mean(self, metric: Metric) -> bool:
        """Whether lm-eval's figure for `metric` is the mean of the per-problem values."""
        values, reported = self.values(metric), self.reported.get(metric)
        if not values or not isinstance(reported, int | float) or self.aggregation(metric) == "median":
            return False
        return math.isclose(math.fsum(values.values()) / len(values), reported, rel_tol=1e-6, abs_tol=1e-6)


@dataclass(frozen=True)
class Run:
    path: Path  # Of the results file.
    setup: Setup
    tasks: dict[str, TaskRun]

    @property
    def record(self) -> RunRecord | None:
        return RunRecord.from_json(self.setup.r2t) if self.setup.r2t else None

    @property
    def mode(self) -> str | None:
        return self.setup.mode


def load_run(path: Path, *, excerpts: bool = False) -> Run:
    """Read the one run at `path`: an --output_path, its model subfolder, or a results file."""
    results_path = find_results(path.expanduser())
    text = read_text(results_path, RESULTS_LIMIT, "results file")
    try:
        results = json.loads(text)
        setup = Setup.read(results, results_path)
        tasks = {name: _load_task(name, results, setup, excerpts) for name in results["configs"]}
    except MALFORMED as error:
        raise R2TError(f"{results_path} is damaged, cut short or not a results file of lm-eval. {RERUN}") from error
    if not tasks:
        raise R2TError(f"{results_path} holds no task. {RERUN}")
    return Run(results_path, setup, tasks)


def find_results(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise R2TError(f"There is no folder {path}. Give the --output_path of an lm_eval run.")
    found = sorted(
        file for file in [*path.glob("*.json"), *path.glob("*/*.json")] if _RESULTS_NAME.fullmatch(file.name)
    )
    if not found:
        raise R2TError(
            f"{path} holds no results_*.json, so no run finished there. "
            "Give the --output_path of a finished `lm_eval --log_samples` run."
        )
    if len(found) > 1:
        listed = "".join(f"\n  {file}" for file in found)
        raise R2TError(f"{path} holds {len(found)} runs. Choose one by giving its results file instead:{listed}")
    return found[0]


def _load_task(name: str, results: dict[str, Any], setup: Setup, excerpts: bool) -> TaskRun:
    results_path = setup.results_path
    # The date ties a samples file to its results file.
    samples_path = results_path.with_name(f"samples_{name}_{results_path.stem.rpartition('_')[2]}.jsonl")
    if not samples_path.exists():
        if results.get("task_hashes"):
            raise R2TError(f"{samples_path} is missing: the run was stopped while saving, or a file was moved. {RERUN}")
        raise R2TError(f"{results_path} has no per-problem results. Repeat the run with --log_samples.")
    config = results["configs"][name]
    keys = [(key.partition(","), value) for key, value in results["results"][name].items() if "," in key]
    expected = results["n-samples"][name]["effective"]
    length = excerpt_length(expected, config.get("repeats", 1)) if excerpts else None
    task = TaskRun(
        name=name,
        setup=setup,
        config=config,
        reported={Metric(key[0], key[2]): value for key, value in keys if not key[0].endswith("_stderr")},
        higher_is_better=results.get("higher_is_better", {}).get(name) or {},
        samples_path=samples_path,
        by_filter=read_problems(samples_path, config, stock_model=not setup.r2t, excerpt_length=length),
    )
    _check_whole(task, expected)
    return task


def _check_whole(task: TaskRun, expected: int) -> None:
    filters = {metric.filter for metric in task.reported} | set(task.by_filter)
    found = min((len(task.by_filter.get(name, {})) for name in filters), default=0)
    if found < max(expected, 1):
        raise R2TError(f"{task.samples_path} is cut short: it holds {found} of {expected} problems. {RERUN}")
    for metric in task.reported:
        if task.aggregation(metric) == "mean" and task.values(metric) and not task.is_mean(metric):
            raise R2TError(
                f"The values of {metric} in {task.samples_path} do not average to the {task.reported[metric]} in the "
                f"results file, so one of the two has been changed. {RERUN}"
            )
