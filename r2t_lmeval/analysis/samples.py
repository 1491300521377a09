"""The table of samples, from studies and plain lm-eval outputs. `load`, `compare` and the report are queries on it."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from r2t_lmeval.analysis.manifest import BASELINE, FILE_NAME, R2T, Cell, Manifest, condition_name
from r2t_lmeval.analysis.runs import SHARES, Json, Run, TaskRun, arguments_text, find_results, load_run
from r2t_lmeval.analysis.statistics import Estimate, are_fractions, estimate_score
from r2t_lmeval.errors import R2TError
from r2t_lmeval.method.probe import ProbeResult
from r2t_lmeval.method.rotation import Rotation
from r2t_lmeval.method.spec import CONTROLS, USER_FUNCTION, MethodSpec, Mode

FAULTS = "environment_faults"
COSTS = ("tokens", "truncated", FAULTS)  # Logged beside the score. Lower is better.
COLUMNS = ["study", "model", "task", "mode", "condition", "problem", "doc_id", "sample", "score", "tokens", *SHARES]
TEXTS = ["prompt", "gold", "extracted", "answer", "trace"]
PLAIN_R2T = MethodSpec().model_dump() | {"solver": "nearest", "pairs": "examples", "traces": "correct"}


@dataclass(eq=False)
class Study:
    """A study's folder, or a set of plain lm-eval outputs."""

    label: str
    manifest: Manifest
    rotations: dict[str, Rotation] = field(default_factory=dict)  # By mode.
    groups: dict[str, list[str]] = field(default_factory=dict)  # lm-eval's groups, with all the tasks under each.
    left_out: list[str] = field(default_factory=list)  # Why some tasks have no cells.


@dataclass(eq=False)
class Arm:
    """A cell with its part of the table. One that is pending or derailed has no `task` and no samples."""

    study: Study
    cell: Cell
    model: str
    task: TaskRun | None = None  # The baseline's, for a cell that is the same as it.
    metric: str = ""
    samples: pd.DataFrame = field(default_factory=pd.DataFrame)
    label: str = ""  # The condition's name, with whatever sets it apart from others of that name.

    @property
    def name(self) -> str:
        return condition_name(self.cell.mode, self.label)

    @property
    def status(self) -> str:
        return self.cell.status if self.task or self.cell.status == "derailed" else "pending"

    @property
    def ran_as_reasoning(self) -> bool:
        """Whether it is a Base baseline that wrote traces. In any other condition, thinking is an outcome."""
        return bool(self.cell.condition == BASELINE and self.task and self.task.run.mode not in (self.cell.mode, None))

    @property
    def probe(self) -> ProbeResult | None:
        recorded = self.task.run.record.probe if self.task and self.task.run.record else None
        return self.study.manifest.probes.get(self.cell.mode, {}).get(self.cell.condition, recorded)

    @property
    def paper(self) -> dict[str, float]:
        """The paper's figures for this cell, if it has any."""
        key = {BASELINE: self.cell.mode, R2T: f"{self.cell.mode}_r2t"}.get(self.cell.condition, "")
        return self.study.manifest.paper.get(self.cell.task, {}).get(key, {})

    @cached_property
    def arguments(self) -> Json:
        """Those that the run recorded, or else those that were planned."""
        arguments: Json = {"hold_out": self.study.manifest.hold_out} if self.cell.condition == R2T else {}
        arguments |= self.cell.arguments
        rotation = self.study.rotations.get(self.cell.mode)
        if rotation and rotation.provenance and self.cell.condition == R2T:  # Older runs do not record it.
            arguments["traces"] = rotation.provenance.traces
        if self.task and self.status == "finished":
            arguments |= self.task.run.treatment
        if "primer" in arguments:
            arguments["primer"] = short_name(str(arguments["primer"]))
        unused = {"rotation", "max_pairs"} if "rows_used" in arguments else {"rotation"}
        return {name: value for name, value in arguments.items() if name not in unused and value is not None}

    @property
    def changes(self) -> Json:
        """The arguments in which it departs from plain R2T."""
        return {name: value for name, value in self.arguments.items() if value != PLAIN_R2T.get(name)}

    @cached_property
    def listings(self) -> pd.DataFrame:
        """The first sample of each doc_id, for what all its samples share."""
        return self.samples[self.samples["sample"] == 0]

    @cached_property
    def problems(self) -> pd.DataFrame:
        return by_problem(self.samples)

    @cached_property
    def means(self) -> dict[str, float]:
        """Over problems. What the run did not log is left out."""
        return self.problems.mean().dropna().to_dict() if self.task else {}

    @cached_property
    def estimate(self) -> Estimate:
        return estimate_score(self.problems["score"].to_numpy())

    @cached_property
    def is_fraction(self) -> bool:
        """Whether every problem scores between 0 and 1, so that it is shown in per cent."""
        return are_fractions(self.problems["score"].to_numpy())

    @cached_property
    def counts(self) -> Json:
        """Problems, samples of each, listings that repeated a problem, and problems with environment faults."""
        if not self.task:
            return {}
        faults = self.task.values.get(f"{FAULTS},{self.metric.partition(',')[2]}")
        return {
            "problems": len(self.problems),
            "samples": int(self.samples["sample"].max()) + 1,
            "merged": len(self.listings) - len(self.problems) + self.task.metadata.get("merged_problems", 0),
            FAULTS: sum(map(bool, faults.values())) if faults else None,
        }


def load(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """Return a table with a row for each sample of these studies or lm-eval outputs, however many folders hold it.

    Its columns are `study`, `model`, `task`, `mode`, `condition`, `problem`, `doc_id`, `sample`, `score` and `tokens`;
    the flags `truncated`, `traced`, `forced`, `empty` and `unboxed`, as 0 or 1; and the whole texts `prompt`, `gold`,
    `extracted`, `answer` and `trace`. What a run did not log is NaN. Of plain outputs, the first is the baseline.
    """
    if not folders:
        raise R2TError("Give load the folder of a study, or the --output_path of an `lm_eval --log_samples` run.")
    arms = [arm for arm in load_arms([Path(folder) for folder in folders], "whole") if arm.status == "finished"]
    parts = [
        rows.assign(study=arm.study.label, model=arm.model, task=arm.cell.task, mode=arm.cell.mode, condition=arm.label)
        for arm, rows in without_copies(arms)
    ]
    return pd.concat(parts or [pd.DataFrame()], ignore_index=True).reindex(columns=COLUMNS + TEXTS).infer_objects()


def by_problem(samples: pd.DataFrame) -> pd.DataFrame:
    """Each problem's means over its samples."""
    return samples.groupby("problem", sort=False)[["score", "tokens", *SHARES]].mean()


def without_copies(arms: Sequence[Arm]) -> Iterator[tuple[Arm, pd.DataFrame]]:
    """Each arm with the samples that no earlier one holds.

    Runs share samples if they have the same settings and agree wherever they overlap. Dropping only those that happen
    to agree would select on the answer.
    """
    earlier: dict[str, list[dict[tuple[int, str, int], int]]] = {}
    for arm in arms:
        places = zip(*(arm.samples[name].tolist() for name in ("doc_id", "problem", "sample")), strict=True)
        own = dict(zip(places, arm.samples["sample_hash"].tolist(), strict=True))
        alike = earlier.setdefault(arm.task.run.settings if arm.task else "", [])
        copies = [other for other in alike if all(own[place] == other[place] for place in own.keys() & other)]
        alike.append(own)
        yield arm, arm.samples[[not any(place in other for other in copies) for place in own]]


def load_arms(folders: Sequence[Path], texts: str) -> list[Arm]:
    """The cells of all the folders, by task, then study, then mode. A folder and its copy are one."""
    studies: dict[Path, Manifest] = {}
    outputs = []
    for folder in (folder.expanduser().resolve() for folder in folders):
        if not (folder / FILE_NAME).exists():
            outputs.append(find_results(folder))
        elif (manifest := Manifest.load(folder)) not in studies.values():
            studies[folder] = manifest
    names = [manifest.name for manifest in studies.values()]
    if len(set(names)) < len(names):
        names = _folder_names(list(studies))
    parts = [_study_arms(name, *study, texts) for name, study in zip(names, studies.items(), strict=True)]
    if outputs:
        parts.append(run_arms([load_run(path, texts) for path in dict.fromkeys(outputs)]))
        parts[-1][0].study.label += " (runs)" if studies else ""
    arms = [arm for part in parts for arm in sorted(part, key=lambda arm: arm.cell.mode)]
    _label(arms)
    tasks = list(dict.fromkeys(arm.cell.task for part in parts for arm in part))
    return sorted(arms, key=lambda arm: tasks.index(arm.cell.task))


def run_arms(runs: Sequence[Run], metric: str | None = None) -> list[Arm]:
    """Plain outputs as a study. The first is the baseline, as is the first untreated one in the other mode."""
    cells = [
        (run.tasks[task], Cell(task=task, lm_eval_task=task, mode=mode, condition=name, control=name in CONTROLS))
        for run, (mode, name) in zip(runs, _conditions(runs), strict=True)
        for task in run.tasks
    ]
    models = {cell.mode: task.run.model for task, cell in reversed(cells)}
    manifest = Manifest(name=short_name(runs[0].model), models=models, cells=[cell for _, cell in cells])
    subtasks = {name: tasks for run in runs for name, tasks in (run.results.get("group_subtasks") or {}).items()}
    groups = {name: _tasks_under(name, subtasks) for name in subtasks if subtasks[name]}
    study = Study(manifest.name, manifest, groups=groups)
    metrics = {}
    for name in dict.fromkeys(task.name for task, _ in cells):
        try:
            metrics[name] = _choose_metric(metric, [run.tasks[name] for run in runs if name in run.tasks])
        except R2TError as error:
            study.left_out.append(str(error))
    if not metrics:
        raise R2TError("\n".join(study.left_out))
    finished = [(task, cell.model_copy(update={"status": "finished"})) for task, cell in cells if task.name in metrics]
    return [_arm(study, cell, task.run.model, task, metrics[task.name]) for task, cell in finished]


def _conditions(runs: Sequence[Run]) -> Iterator[tuple[Mode, str]]:
    """Each run's mode and condition. Runs of one treatment on different tasks are one condition."""
    thinks = any(task.shows_delimiters for task in runs[0].tasks.values())
    usual_mode: Mode = next((run.mode for run in runs if run.mode), "reasoning" if thinks else "base")
    # An --output_path holds a folder for the model, unless it names a file.
    folders = [run.path.parent / (".." if run.path.name.startswith("results_") else "") for run in runs]
    named: dict[tuple[Mode, str], list[Run]] = defaultdict(list)
    for run, folder in zip(runs, _folder_names(folders), strict=True):
        mode = run.record.mode_asked if run.record else run.mode or usual_mode
        primer = short_name(str(run.treatment.get("primer", "")))
        is_baseline = not run.treatment or (run is runs[0] and len(runs) > 1)
        name = BASELINE if is_baseline else R2T if primer == "rotated" else primer or folder
        if not all(run.continues(other) for other in named[mode, name]):
            name = folder
        named[mode, name].append(run)
        yield mode, name


def short_name(name: str) -> str:
    """A model's or a file's name without the folders above it, which are no business of a report's readers."""
    path = Path(name)
    return "/".join(path.parts[-2 if path.name == "model" else -1 :]) if path.is_absolute() else name


def _folder_names(folders: Sequence[Path]) -> list[str]:
    names = [folder.resolve().name for folder in folders]
    is_clear = len({*names, BASELINE, R2T, *CONTROLS}) == len(names) + 2 + len(CONTROLS)
    return names if is_clear else [f"{name} ({number})" for number, name in enumerate(names, start=1)]


def _tasks_under(name: str, subtasks: dict[str, list[str]]) -> list[str]:
    return [task for child in subtasks.get(name) or [] for task in _tasks_under(child, subtasks)] or [name]


def _study_arms(label: str, folder: Path, manifest: Manifest, texts: str) -> list[Arm]:
    rotations: dict[str, Rotation] = {mode: Rotation.load(folder / file) for mode, file in manifest.rotations.items()}
    study = Study(label, manifest, rotations)
    tasks = {cell.key: task for cell in manifest.cells if (task := _cell_task(folder, cell, texts))}
    for mode, rotation in rotations.items():
        cells = [cell for cell in manifest.cells if cell.mode == mode and "rotation" not in cell.arguments]
        records = [tasks[cell.key].run.record for cell in cells if cell.key in tasks]
        used = {record.rotation_digest for record in records if record and record.rotation_digest}
        if used and rotation.digest not in used:
            raise R2TError(f"The {mode} rotation in {folder} is not the one that its cells used. Run the study again.")
    labels = {key[0] for key in tasks}
    metrics = {label: _choose_metric(None, [tasks[key] for key in tasks if key[0] == label]) for label in labels}
    arms = []
    for cell in manifest.cells:
        task = tasks.get((cell.task, cell.mode, BASELINE) if cell.status == "same" else cell.key)
        model = manifest.models[cell.mode]
        arms.append(_arm(study, cell, model, task, metrics[cell.task]) if task else Arm(study, cell, model))
    return arms


def _cell_task(folder: Path, cell: Cell, texts: str) -> TaskRun | None:
    """None unless the cell is finished, and no later run has taken its place."""
    if cell.folder is None:
        return None
    path = next((folder / cell.folder).rglob(cell.results), None) if cell.results else folder / cell.folder
    if path is None:
        return None
    run = load_run(path, texts)
    recorded = run.record.treatment if run.record else {}
    planned = {name: value for name, value in cell.arguments.items() if name in MethodSpec.treatment_fields()}
    spec = MethodSpec.parse(planned | {"rotation": None})
    is_untreated = cell.condition == BASELINE or (planned.get("rotation") == "none" and not spec.treatment())
    # A file has more than one path, and a rotation without provenance can only hold out problems.
    checked = {name for name in planned if not USER_FUNCTION.fullmatch(str(planned[name]))} - {"rotation", "hold_out"}
    if not (
        cell.lm_eval_task in run.tasks
        and (run.record.mode_asked if run.record else run.mode) == cell.mode
        and bool(recorded) != is_untreated
        and all(getattr(spec, name) in (recorded[name], None) for name in checked & recorded.keys())
    ):
        raise R2TError(
            f"{run.path} should hold {cell.lm_eval_task} as {condition_name(cell.mode, cell.condition)}, but holds "
            f"{', '.join(run.tasks)} ({run.describe()}). Delete that folder and run `r2t study` again."
        )
    return run.tasks[cell.lm_eval_task]


def _choose_metric(wanted: str | None, tasks: Sequence[TaskRun]) -> str:
    """Resolve `name`, `name,filter` or nothing to a metric that is a mean over problems in all the runs."""
    usable = [metric for metric in tasks[0].reported if all(task.is_mean(metric) for task in tasks)]
    name, _, filter_name = (part.strip() for part in (wanted or "acc").partition(","))
    matches = [each for each in usable if each == f"{name},{filter_name or each.partition(',')[2]}"]
    matches += [] if wanted else [each for each in usable if each.partition(",")[0] not in COSTS]
    if matches:
        return matches[0]
    cure = f"Choose one with --metric: {' or '.join(usable)}." if usable else "It cannot be compared."
    raise R2TError(
        f"{tasks[0].name} has no {f'metric {wanted!r}' if wanted else 'score'} that is a mean of one number per "
        f"problem in every run. {cure}"
    )


def _arm(study: Study, cell: Cell, model: str, task: TaskRun, metric: str) -> Arm:
    """Score a task's samples. One that was not graded by itself takes its problem's score."""
    run, values = task.run, task.values[metric]
    samples = task.samples[(task.samples["filter"] == metric.partition(",")[2]) & task.samples["doc_id"].isin(values)]
    doc_ids, grades, names = samples["doc_id"].tolist(), samples["acc"], _name_problems(samples, task.name)
    scores = np.array([values[doc_id] for doc_id in doc_ids], dtype=float)
    is_own = abs(grades.groupby(samples["doc_id"]).transform("mean").to_numpy() - scores) < 1e-9
    samples = samples.assign(
        score=np.where(is_own & metric.startswith("acc"), grades, scores),
        problem=pd.Series([names[doc_id] for doc_id in doc_ids], samples.index, dtype=object),
    )
    if not run.record:
        shows = not run.think_end_token and (task.shows_delimiters or run.mode == "base")
        traced = (samples["opened"] | samples["closed"]).astype(float) if shows else math.nan
        samples = samples.assign(traced=traced)
        samples.loc[samples["prompt_opens"], "traced"] = 1.0
    return Arm(study, cell, model, task, metric, samples, cell.condition)


def _name_problems(samples: pd.DataFrame, task: str) -> dict[int, str]:
    """Each doc_id's problem. Listings with the same document, or the same question and answer, are one."""
    asked: dict[int, tuple[int, int]] = {}
    firsts: dict[object, str] = {}
    owners: dict[str, int] = {}
    names = {}
    columns = ["doc_id", "problem", "doc_hash", "image_hash", "asked_hash", "question_hash"]
    for doc_id, problem, doc, image, exactly, question in zip(
        *(samples[name].tolist() for name in columns), strict=True
    ):
        earlier, its_question = asked.setdefault(exactly, (doc_id, question))
        if its_question != question:
            raise R2TError(
                f"{task} lists one problem with two keys: doc_id {earlier} and {doc_id} ask the same and expect "
                "different answers. Correct the data, or leave the wrong one out with --samples, and run again."
            )
        # Problems can share a statement, and differ in a passage, their choices or an image.
        own = problem if owners.setdefault(problem, doc_id) == doc_id else f"{problem}-{doc_id}"
        names[doc_id] = firsts.setdefault(question, firsts.get((doc, image), own))
        firsts.setdefault((doc, image), names[doc_id])
    return names


def _label(arms: Sequence[Arm]) -> None:
    """R2T is labelled with all its changes, and any other condition with those in which its namesakes differ."""
    conditions: dict[tuple[Study, str, str], list[Arm]] = {}
    for arm in arms:
        conditions.setdefault((arm.study, arm.cell.mode, arm.cell.condition), []).append(arm)
    changes = {
        key: max(each, key=lambda arm: (arm.status == "finished", arm.arguments.get("rows_used", math.inf))).changes
        for key, each in conditions.items()
    }
    for key, own in changes.items():
        name = key[2]
        namesakes = [other for other_key, other in changes.items() if other_key[1:] == key[1:]]
        shown = {
            argument: value
            for argument, value in own.items()
            if name == R2T or argument == "rows_used" or any(other.get(argument) != value for other in namesakes)
        }
        if name == BASELINE:  # The first of several plain outputs may have a treatment.
            shown = {"primer": primer} | own if (primer := conditions[key][0].arguments.get("primer")) else own
        for arm in conditions[key]:
            arm.label = f"{name} ({arguments_text(dict(sorted(shown.items())))})" if shown else name
