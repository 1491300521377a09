"""Loading studies: each cell with its run and its score, once it is sure that they are what the manifest says."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from r2t_lmeval.analysis.manifest import BASELINE, R2T, Cell, Manifest, Status, condition_name
from r2t_lmeval.analysis.runs import Run, TaskRun, load_run
from r2t_lmeval.analysis.scores import Score, choose_metric, score
from r2t_lmeval.errors import R2TError
from r2t_lmeval.method.probe import ProbeResult
from r2t_lmeval.method.spec import USER_FUNCTION

STATUS_TEXT = {"pending": "not finished", "derailed": "left out: derailed", "same": "same as baseline"}


@dataclass(frozen=True, eq=False)
class Study:
    label: str  # Its name, unless another study of the report has that too.
    folder: Path
    manifest: Manifest


@dataclass(frozen=True, eq=False)
class CellResult:
    study: Study
    cell: Cell
    status: Status
    run: TaskRun | None  # The baseline's, for a cell that is the same as it.
    score: Score | None

    @property
    def name(self) -> str:
        return condition_name(self.cell.mode, self.cell.condition)

    @property
    def probe(self) -> ProbeResult | None:
        return self.study.manifest.probes.get(self.cell.mode, {}).get(self.cell.condition)

    @property
    def paper(self) -> dict[str, float]:
        """The paper's figures for this cell, if it has any."""
        key = {BASELINE: self.cell.mode, R2T: f"{self.cell.mode}_r2t"}.get(self.cell.condition, "")
        return self.study.manifest.paper.get(self.cell.task, {}).get(key, {})

    @property
    def withheld(self) -> bool:
        """GPQA's authors ask that its questions are not republished, and responses quote them."""
        dataset = self.run.config.get("dataset_path") if self.run else ""
        return "gpqa" in f"{self.cell.task} {self.cell.lm_eval_task} {dataset}".lower()

    @property
    def thought_in_base_mode(self) -> bool:
        return self.run is not None and self.run.setup.mode != self.cell.mode

    @property
    def arguments(self) -> dict[str, object]:
        """The method arguments that the run recorded, or else those that were planned. The rotation is the study's."""
        recorded = self.run.setup.treatment if self.run and self.status == "finished" else {}
        return {name: value for name, value in (self.cell.arguments | recorded).items() if name != "rotation"}


def load_studies(folders: Sequence[Path]) -> list[Study]:
    """A folder that is named twice is one study."""
    manifests = {folder.expanduser().resolve(): Manifest.load(folder.expanduser()) for folder in folders}
    namings = (
        [manifest.name for manifest in manifests.values()],
        [folder.name for folder in manifests],
        [str(folder) for folder in manifests],
    )
    labels = next(names for names in namings if len(set(names)) == len(names))
    return [Study(label, folder, manifests[folder]) for label, folder in zip(labels, manifests, strict=True)]


def load_results(study: Study) -> list[CellResult]:
    cells = study.manifest.cells
    runs = {cell.key: run for cell in cells if (run := _task_run(study, cell))}
    metrics = {
        task: choose_metric(None, *(run for key, run in runs.items() if key[0] == task))
        for task in {key[0] for key in runs}
    }
    results = []
    for cell in cells:
        run = runs.get((cell.task, cell.mode, BASELINE) if cell.status == "same" else cell.key)
        status = cell.status if run or cell.status == "derailed" else "pending"
        results.append(CellResult(study, cell, status, run, score(run, metrics[cell.task]) if run else None))
    return results


def main_arguments(results: Sequence[CellResult], study: Study) -> dict[str, object]:
    """R2T's method arguments in one study."""
    main = [result for result in results if result.study is study and result.cell.condition == R2T]
    return {"hold_out": study.manifest.hold_out} | max((result.arguments for result in main), key=len, default={})


def _task_run(study: Study, cell: Cell) -> TaskRun | None:
    """None unless the cell is finished, and no later run has taken its place."""
    if cell.folder is None:
        return None
    folder = study.folder / cell.folder
    path = next(folder.rglob(cell.results), None) if cell.results else folder
    if path is None:
        return None
    run = load_run(path, excerpts=True)
    if not _is_as_described(run, cell):
        raise R2TError(
            f"{run.path} should hold {cell.lm_eval_task} as {condition_name(cell.mode, cell.condition)}, but holds "
            f"{', '.join(run.tasks)} ({run.setup.describe()}). Delete that folder and run `r2t study` again."
        )
    return run.tasks[cell.lm_eval_task]


def _is_as_described(run: Run, cell: Cell) -> bool:
    recorded = run.setup.treatment
    # Not the files, since a file has more than one path.
    planned = {name: value for name, value in cell.arguments.items() if name != "rotation"}
    planned = {name: value for name, value in planned.items() if not USER_FUNCTION.fullmatch(str(value))}
    return (
        cell.lm_eval_task in run.tasks
        and run.setup.r2t.get("mode_asked", run.setup.mode) == cell.mode
        and bool(recorded) == (cell.condition != BASELINE)
        and all(planned[name] in (recorded[name], None) for name in planned.keys() & recorded)
    )
