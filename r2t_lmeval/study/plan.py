"""A recipe laid out as cells: checked as far as it can be without any weights, with what it should cost."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from r2t_lmeval.analysis.manifest import BASELINE, Cell, Manifest
from r2t_lmeval.analysis.runs import load_run
from r2t_lmeval.analysis.statistics import detectable_effects
from r2t_lmeval.engines.devices import default_device, describe_device
from r2t_lmeval.engines.settings import budget_in
from r2t_lmeval.errors import R2TError
from r2t_lmeval.harness import patches
from r2t_lmeval.harness.task import R2TTask
from r2t_lmeval.method.primer import Method
from r2t_lmeval.method.probe import ProbeResult
from r2t_lmeval.method.rotation import MIN_ROWS, Rotation, Source
from r2t_lmeval.method.spec import MODES, MethodSpec, Mode
from r2t_lmeval.study.checkpoints import Checkpoints
from r2t_lmeval.study.options import BACKENDS
from r2t_lmeval.study.recipe import FITTED, NONE, UNTREATED, Condition, Recipe
from r2t_lmeval.study.tasks import LoadedTask, load_all

ASSUMED_TOKENS = {"base": 1000.0, "reasoning": 8000.0}


@dataclass(frozen=True, eq=False)
class PlannedCell:
    loaded: LoadedTask
    mode: Mode
    condition: Condition

    @property
    def label(self) -> str:
        return self.loaded.spec.label

    @property
    def place(self) -> str:
        """Its folder, within `cells`."""
        return f"{self.label}/{self.mode}-{self.condition.folder}"

    @property
    def answers(self) -> int:
        return self.loaded.problems * self.loaded.spec.repeats


class Plan:
    def __init__(self, recipe: Recipe, folder: Path) -> None:
        """Check the models, the data, the rotations and the executor. Nothing is written or generated."""
        if folder.exists() and not folder.is_dir():
            raise R2TError(f"{folder} is a file. Give --output a folder.")
        self.recipe, self.folder = recipe, folder.absolute()
        self._measured: dict[tuple[str, Mode], float] = {}  # The mean length of a baseline's answers.
        self._sources: list[Source] = []  # Of the last fit.
        self._probes: dict[Mode, dict[str, ProbeResult]] = {mode: {} for mode in recipe.modes}
        with suppress(R2TError):  # The folder may be new, or its manifest damaged.
            self._learn_from(Manifest.load(self.folder))

        fits = FITTED in recipe.rotations.values()
        models = {mode: recipe.models[mode] for mode in MODES if mode in recipe.modes or (fits and mode == "reasoning")}
        self.checkpoints = Checkpoints(models, recipe.options, self.folder / "cache")
        if len(models) > 1:
            self.checkpoints.check_modes_differ()
        self.fit_tasks = self._load_fit_tasks() if fits else {}  # With how many problems of each are tried.
        self.cells = [cell for mode in recipe.modes for cell in self._cells_of(mode)]

    def manifest(self) -> Manifest:
        """With every cell pending."""
        recipe = self.recipe
        hold_outs = [cell.condition.method.get("hold_out") for cell in self.cells]
        return Manifest(
            name=recipe.name,
            note=recipe.file.note,
            models={mode: recipe.models[mode] for mode in recipe.modes},
            hold_out=next(filter(None, hold_outs), MethodSpec().hold_out),
            reused_rotations={mode: file for mode, file in recipe.rotations.items() if file not in (NONE, FITTED)},
            probes=self._probes,
            cells=[self.entry(cell) for cell in self.cells],
            paper=recipe.paper,
        )

    def entry(self, cell: PlannedCell) -> Cell:
        """Its entry in the manifest, as pending."""
        condition = cell.condition
        has_own_rotation = condition.rotation == NONE or condition.rotation != self.recipe.rotations[cell.mode]
        rotation = {"rotation": condition.rotation} if has_own_rotation and condition is not UNTREATED else {}
        return Cell(
            task=cell.label,
            lm_eval_task=cell.loaded.spec.task,
            mode=cell.mode,
            condition=condition.key,
            arguments=rotation | condition.method | condition.options,
            control=condition.control,
        )

    def length(self, mode: Mode, loaded: LoadedTask) -> tuple[float, str]:
        """The tokens to expect in one answer, and where that figure comes from."""
        label, task = loaded.spec.label, loaded.task
        tokens, source = ASSUMED_TOKENS[mode], "assumed"
        if (label, mode) in self._measured:
            tokens, source = self._measured[label, mode], "as measured in this folder"
        elif in_paper := self.recipe.paper.get(label, {}).get(mode, {}).get("tokens"):
            tokens, source = in_paper, "as in the paper"
        budget = budget_in(patches.cli_gen_kwargs(task))
        if budget is None and (mode == "base" or isinstance(task, R2TTask)):  # A stock task's does not bound a trace.
            budget = budget_in(task.config.generation_kwargs)
        if isinstance(budget, int | float) and budget < tokens:
            return budget, "assumed: the whole budget"
        return tokens, source

    def fit_tokens(self, tasks: Iterable[LoadedTask]) -> float:
        return sum(self.fit_tasks[each] * self.length("reasoning", each)[0] for each in tasks)

    def to_text(self) -> str:
        recipe, device = self.recipe, describe_device(self.recipe.options.device or default_device())
        lines = [f"Study {recipe.name}, with {BACKENDS[recipe.options.backend]} on {device}, into {self.folder}"]
        if self.fit_tasks:
            tried = ", ".join(f"{count} of {each.spec.label}" for each, count in self.fit_tasks.items())
            lines.append(f"  fit: on the traces of {recipe.models['reasoning']}, trying {tried}")
        for mode in recipe.modes:
            lines += self._mode_lines(mode)
        # A fit's traces are the first samples of the Reasoning baselines, where the study has those.
        fit_only = [each for each in self.fit_tasks if not each.spec.evaluate or "reasoning" not in recipe.modes]
        tokens = sum(cell.answers * self.length(cell.mode, cell.loaded)[0] for cell in self.cells)
        rounded = float(f"{tokens + self.fit_tokens(fit_only):.2g}")
        about = f"{rounded / 1e6:g} million" if rounded >= 1e6 else f"{rounded:,.0f}"
        total = f"  {len(self.cells)} cells, {sum(cell.answers for cell in self.cells):,} answers, about {about} tokens"
        lines.append(total + (", of which those in the cache are not generated again" if self._measured else ""))
        return "\n".join(lines)

    def _mode_lines(self, mode: Mode) -> list[str]:
        recipe, sizes = self.recipe, {}
        settings = ", ".join(f"{name}={value!r}" for name, value in recipe.options_for(mode).gen_kwargs.items())
        lines = [f"  {mode}: {recipe.models[mode]}" + (f", with {settings}" if settings else "")]
        if recipe.rotations[mode] != FITTED:
            lines.append(f"    rotation: {recipe.rotations[mode]}")
        lines.append(f"    conditions: {'; '.join(condition.name for condition in recipe.conditions[mode])}")
        for each in (cell.loaded for cell in self.cells if cell.mode == mode and cell.condition is UNTREATED):
            sizes[each.spec.label] = each.problems, each.spec.repeats
            tokens, source = self.length(mode, each)
            size = f"{each.problems} problems x {each.spec.repeats}"
            lines.append(f"    {each.spec.label}: {size}, of {tokens:,.0f} tokens ({source})")
        return [*lines, f"    {detectable_effects(sizes, modes=len(recipe.modes)).to_text()}"]

    def _cells_of(self, mode: Mode) -> list[PlannedCell]:
        """Task by task. Conditions share their loaded tasks, unless they change the prompts or the settings."""
        specs = [spec for spec in self.recipe.tasks_for(mode) if spec.evaluate]
        usual, columns = load_all(specs, self.recipe.options_for(mode)), []
        for condition in self.recipe.conditions[mode]:
            tasks = load_all(specs, self.recipe.options_for(mode, condition)) if condition.options else usual
            if condition.rotation == FITTED:
                method = Method(MethodSpec(rotation=FITTED, **condition.method))
                self._check_a_fit_could_serve(method.spec, tasks)
            else:
                method = self.checkpoints.method(mode, condition.rotation, **condition.method)
            self.checkpoints.check_can_run(mode, tasks, method)
            columns.append([PlannedCell(loaded, mode, condition) for loaded in tasks])
        return [cell for row in zip(*columns, strict=True) for cell in row]

    def _load_fit_tasks(self) -> dict[LoadedTask, int]:
        """In the order of the folder's last fit. Another would round otherwise, and so change every primer."""
        specs = [spec for spec in self.recipe.tasks_for("reasoning") if spec.fit]
        if not specs:
            raise R2TError("Every task has `fit: false`. Add one to fit on, or name a fitted file as `rotation`.")
        tasks, sources = load_all(specs, self.recipe.options), self._sources
        self.checkpoints.check_can_fit(tasks)

        def position(task: LoadedTask) -> int:
            """A task may have been renamed or edited since."""
            same_problems = {index for index, source in enumerate(sources) if source.benchmark == task.benchmark}
            same_label = {index for index, source in enumerate(sources) if source.label == task.spec.label}
            return min(same_problems & same_label or same_problems or same_label, default=len(sources))

        return {each: min(each.problems, self.recipe.file.problems_per_task) for each in sorted(tasks, key=position)}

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

    def _learn_from(self, earlier: Manifest) -> None:
        """Take from the folder's last run its lengths, its fit's order, and the findings that the cache lacks."""
        for mode, conditions in self.recipe.conditions.items():
            keys = [condition.key for condition in conditions]
            found = earlier.probes.get(mode, {}).items()  # The cache has all that came with a KL.
            self._probes[mode] = {key: result for key, result in found if key in keys and result.kl is None}
        for mode in earlier.rotations.keys() - earlier.reused_rotations.keys():
            with suppress(R2TError):
                provenance = Rotation.load(self.folder / earlier.rotations[mode]).provenance
                self._sources = provenance.sources if provenance else []
        for cell in earlier.cells:
            is_same_model = earlier.models[cell.mode] == self.recipe.models[cell.mode]
            if cell.condition == BASELINE and cell.folder and is_same_model:
                with suppress(R2TError):  # A damaged cell tells nothing.
                    record = load_run(self.folder / cell.folder / (cell.results or "")).record
                    if record and (task := record.tasks.get(cell.lm_eval_task)) and task.tokens:
                        self._measured[cell.task, cell.mode] = task.tokens
