"""A recipe, checked as far as it can be without any weights, and laid out as cells."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from r2t_lmeval.analysis.manifest import Cell, Manifest, condition_name
from r2t_lmeval.errors import R2TError
from r2t_lmeval.method.primer import load_function
from r2t_lmeval.method.rotation import MIN_ROWS, Rotation
from r2t_lmeval.method.rotation_file import Source
from r2t_lmeval.method.spec import MethodSpec, Mode
from r2t_lmeval.study.checkpoints import Checkpoints
from r2t_lmeval.study.conditions import UNPRIMED, Condition
from r2t_lmeval.study.fitting import grading_metric
from r2t_lmeval.study.probing import check_enough_rows, mode_of
from r2t_lmeval.study.recipe import Recipe
from r2t_lmeval.study.task_loading import LoadedTask, load_all


@dataclass(frozen=True, eq=False)
class PlannedCell:
    loaded: LoadedTask
    mode: Mode
    condition: Condition

    @property
    def label(self) -> str:
        return self.loaded.spec.label

    @property
    def title(self) -> str:
        return f"{self.label}, {condition_name(self.mode, self.condition.name)}"

    @property
    def place(self) -> str:
        """Its folder, within `cells`."""
        return f"{self.label}/{self.mode}-{self.condition.folder}"

    @property
    def answers(self) -> int:
        return self.loaded.problems * self.loaded.spec.repeats

    def entry(self, **state: str | None) -> Cell:
        """Its entry in the manifest, which is pending unless `state` says otherwise."""
        condition = self.condition
        return Cell(
            task=self.label,
            lm_eval_task=self.loaded.spec.task,
            mode=self.mode,
            condition=condition.name,
            arguments=condition.arguments,
            control=condition.control,
        ).model_copy(update=state)


class Plan:
    def __init__(self, recipe: Recipe, folder: Path) -> None:
        """Check the models, the data, the rotations and the executor. Nothing is written or generated."""
        if folder.exists() and not folder.is_dir():
            raise R2TError(f"{folder} is a file. Give --output a folder.")
        self.recipe = recipe
        self.folder = folder.absolute()
        self.earlier = _earlier_manifest(self.folder)
        self.rotations: dict[str, Rotation] = {}  # The files that the recipe names.
        self.reused = self._find_reused()
        self.fitted_modes = [mode for mode in recipe.modes if mode not in self.reused]
        self.conditions = {mode: self._conditions_of(mode) for mode in recipe.modes}
        self.checkpoints = self._check_models()

        scored = [spec for spec in recipe.tasks if spec.evaluate]
        self.tasks = {
            mode: load_all([recipe.spec_for(mode, spec) for spec in scored], recipe.options_for(mode), groups=False)
            for mode in recipe.modes
        }
        fitted = [recipe.spec_for("reasoning", spec) for spec in recipe.tasks if spec.fit and self.fitted_modes]
        self.fit_tasks = self._in_earlier_order(load_all(fitted, recipe.options_for("reasoning"), groups=False))
        self._check_tasks()
        self._check_conditions()
        self.cells = [
            PlannedCell(loaded, mode, condition)
            for mode in recipe.modes
            for loaded in self.tasks[mode]
            for condition in self.conditions[mode]
        ]

    def rotation_file(self, mode: Mode, condition: Condition) -> str | None:
        """The file that a primed condition takes its rotation from, unless the study fits it."""
        return condition.arguments.get("rotation", self.reused.get(mode))

    def check_rotation(self, mode: Mode, condition: Condition, rotation: Rotation) -> None:
        self.checkpoints.check_width(mode, rotation)
        method = self.checkpoints.method(mode, **condition.arguments | {"rotation": rotation})
        check_enough_rows(method, self.tasks[mode])

    def manifest(self) -> Manifest:
        """With every cell pending."""
        recipe = self.recipe
        return Manifest(
            name=recipe.name,
            note=recipe.note,
            models={mode: recipe.models[mode] for mode in recipe.modes},
            hold_out=MethodSpec(**recipe.conditions[1].arguments).hold_out,
            reused_rotations=self.reused,
            cells=[cell.entry() for cell in self.cells],
            paper=recipe.paper,
        )

    def _modes_served_by(self, file: str) -> list[Mode]:
        """The study's modes in which a rotation file can be used."""
        if file not in self.rotations:
            self.rotations[file] = Rotation.load(file)
        fitted_for = mode_of(self.rotations[file])
        modes = [mode for mode in self.recipe.modes if fitted_for in (mode, None)]
        if not modes:
            raise R2TError(f"{file} was fitted for {fitted_for} mode, which is not among the recipe's `modes`.")
        return modes

    def _find_reused(self) -> dict[Mode, str]:
        asked = self.recipe.rotation or {}
        if isinstance(asked, str):
            return dict.fromkeys(self._modes_served_by(asked), asked)
        reused = {mode: file for mode, file in asked.items() if mode in self.recipe.modes}
        for mode, file in reused.items():
            if mode not in self._modes_served_by(file):
                raise R2TError(f"{file} was not fitted for {mode} mode. Fit one with `r2t fit --mode {mode}`.")
        return reused

    def _conditions_of(self, mode: Mode) -> list[Condition]:
        """A condition with a rotation of its own runs in the mode that it was fitted for."""
        return [
            condition
            for condition in self.recipe.conditions
            if "rotation" not in condition.arguments or mode in self._modes_served_by(condition.arguments["rotation"])
        ]

    def _in_earlier_order(self, tasks: list[LoadedTask]) -> list[LoadedTask]:
        """That of the folder's last fit. Another order would round otherwise, and so change every primer."""
        if self.earlier is None:
            return tasks
        sources: list[Source] = []
        for mode, file in self.earlier.rotations.items():
            if mode not in self.earlier.reused_rotations:
                with suppress(R2TError):
                    provenance = Rotation.load(self.folder / file).provenance
                    sources = provenance.sources if provenance else []

        def position(task: LoadedTask) -> int:
            """A task may have been renamed or edited since."""
            same_problems = {index for index, source in enumerate(sources) if source.benchmark == task.benchmark}
            same_label = {index for index, source in enumerate(sources) if source.label == task.spec.label}
            return min(same_problems & same_label or same_problems or same_label, default=len(sources))

        return sorted(tasks, key=position)

    def _check_models(self) -> Checkpoints:
        recipe = self.recipe
        models = {mode: recipe.models[mode] for mode in recipe.modes}
        if self.fitted_modes:
            models["reasoning"] = recipe.models["reasoning"]
        checkpoints = Checkpoints(models, recipe.options, self.folder / "cache")
        if len(models) > 1:
            checkpoints.check_modes_differ()
        if self.fitted_modes:
            checkpoints.warn_if_it_may_not_think()
        return checkpoints

    def _check_tasks(self) -> None:
        self.checkpoints.check_can_run([*self.fit_tasks, *self.tasks[self.recipe.modes[0]]])
        if self.fitted_modes and not self.fit_tasks:
            raise R2TError("Every task has `fit: false`. Add one to fit on, or name a fitted file as `rotation`.")
        for each in self.fit_tasks:
            grading_metric(each)

    def _check_conditions(self) -> None:
        for mode, conditions in self.conditions.items():
            for condition in conditions:
                if condition is UNPRIMED:
                    continue
                spec = MethodSpec(**condition.arguments)
                load_function(spec.primer)
                if file := self.rotation_file(mode, condition):
                    self.check_rotation(mode, condition, self.rotations[file])
                else:
                    self._check_a_fit_could_serve(spec, self.tasks[mode])

    def _check_a_fit_could_serve(self, spec: MethodSpec, tasks: list[LoadedTask]) -> None:
        fitted = {each.benchmark for each in self.fit_tasks}
        for each in tasks:
            usable = fitted - {each.benchmark} if spec.hold_out == "benchmark" else fitted
            if not usable:
                raise R2TError(
                    f"{each.spec.label} is never primed with its own problems, and the recipe has no other benchmark "
                    "to fit on. Add `hold_out: problem`, which leaves out only each problem's own pair; or name a file "
                    "that was fitted on other problems as `rotation`; or add a task."
                )
            if spec.pairs == "dataset_means" and len(usable) < MIN_ROWS:
                raise R2TError(
                    f"pairs=dataset_means needs {MIN_ROWS} benchmarks to fit on for {each.spec.label}, and the recipe "
                    f"leaves {len(usable)}. Add a task."
                )


def _earlier_manifest(folder: Path) -> Manifest | None:
    """None if the folder is new, or its manifest is damaged."""
    try:
        return Manifest.load(folder)
    except R2TError:
        return None
