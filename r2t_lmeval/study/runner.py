"""`r2t study`: whatever is not done yet of a plan, the baselines and R2T first."""

from contextlib import closing
from functools import partial
from pathlib import Path

from r2t_lmeval.analysis.manifest import FILE_NAME, condition_name
from r2t_lmeval.analysis.report import write_report
from r2t_lmeval.engines.delimiters import Delimiters
from r2t_lmeval.errors import R2TError
from r2t_lmeval.harness import patches
from r2t_lmeval.method.rotation import Rotation
from r2t_lmeval.method.spec import Mode
from r2t_lmeval.study.conditions import UNPRIMED
from r2t_lmeval.study.cost import Cost
from r2t_lmeval.study.fitting import KeptTraces, collect_traces, fit_rotation
from r2t_lmeval.study.plan import Plan, PlannedCell
from r2t_lmeval.study.processes import is_first_process, locked, on_first_process
from r2t_lmeval.study.progress import Stage, StudyProgress
from r2t_lmeval.study.survey import CellState, ModeSetup, survey

FIT = "the fit's traces"


class StudyRunner:
    def __init__(self, plan: Plan, cost: Cost) -> None:
        self._plan = plan
        self._cost = cost
        self._manifest = plan.manifest()
        self._progress = StudyProgress(hidden=not is_first_process())
        self._setups: dict[Mode, ModeSetup] = {}

    def run(self) -> str | None:
        """Return the report's text, to the first of several processes."""
        plan = self._plan
        plan.checkpoints.observer = self._progress
        with locked(plan.folder):
            # An earlier run's manifest and report stay until one of its cells may change.
            if not (plan.folder / FILE_NAME).exists():
                self._save_manifest()
            with patches.environment_described_once(), closing(plan.checkpoints), closing(self._progress):
                self._run_cells()
            return write_report(plan.folder) if is_first_process() else None

    def _run_cells(self) -> None:
        for cell in self._plan.cells:
            self._expect(cell, cell.answers)
        traces = self._collect_traces() if self._plan.fitted_modes else None
        later: list[PlannedCell] = []
        for modes in self._modes_by_checkpoint():
            pending = [cell for mode in modes for cell in self._prepare(mode, traces)]
            self._save_manifest()
            for cell in pending:
                if cell.condition.is_main:
                    self._run_cell(cell)
            others = [cell for cell in pending if not cell.condition.is_main]
            others.sort(key=lambda cell: self._plan.recipe.conditions.index(cell.condition))
            later = others + later  # Those of the checkpoint that is loaded come first.
        for cell in later:
            self._run_cell(cell)

    def _modes_by_checkpoint(self) -> list[list[Mode]]:
        """The reasoning checkpoint comes first, since a fit has loaded it already."""
        modes, models = self._plan.recipe.modes, self._plan.recipe.models
        return [modes] if models["base"] == models["reasoning"] else [[mode] for mode in reversed(modes)]

    def _collect_traces(self) -> KeptTraces:
        """These generations are the first samples of the Reasoning cells, which find them in the cache."""
        plan = self._plan
        tried = sum(map(self._cost.problems_tried, plan.fit_tasks))
        self._progress.expect(FIT, Stage(tried, FIT), self._cost.fit_tokens(plan.fit_tasks) / tried)
        model = plan.checkpoints.get("reasoning")
        with self._progress.running(FIT, FIT, model.world_size):
            return collect_traces(model, plan.fit_tasks, plan.recipe.problems_per_task)

    def _prepare(self, mode: Mode, traces: KeptTraces | None) -> list[PlannedCell]:
        """Settle the mode's rotations, note what needs no run, and return the cells that do."""
        self._plan.checkpoints.get(mode)  # Every process loads it, before the first works alone.
        self._setups[mode] = self._set_up(mode, traces)
        found = on_first_process(partial(survey, self._setups[mode]))
        if found.probes:
            probes = self._manifest.probes | {mode: found.probes}
            self._manifest = self._manifest.model_copy(update={"probes": probes})
        cells = [cell for cell in self._plan.cells if cell.mode == mode]
        for cell in cells:
            self._expect(cell, found.states[cell.place].missing)
            self._record(cell, found.states[cell.place])
        derailed = [cell.condition.name for cell in cells if found.states[cell.place].status == "derailed"]
        for name in dict.fromkeys(derailed):
            words = found.probes[name].first_words[0]
            self._progress.say(
                f"{condition_name(mode, name)} derails the model, which begins {words!r}. It is left out, unless the "
                "recipe has `run_derailed: true`."
            )
        return [cell for cell in cells if found.states[cell.place].status == "pending"]

    def _set_up(self, mode: Mode, traces: KeptTraces | None) -> ModeSetup:
        plan = self._plan
        if mode in plan.reused:
            rotation = plan.rotations[plan.reused[mode]]
        else:
            assert traces is not None
            rotation = fit_rotation(plan.checkpoints.get(mode), traces)
        own_path = self._keep(mode, rotation)
        rotations = self._manifest.rotations | {mode: own_path.relative_to(plan.folder).as_posix()}
        self._manifest = self._manifest.model_copy(update={"rotations": rotations})

        paths = {}
        for condition in plan.conditions[mode][1:]:
            if file := condition.arguments.get("rotation"):
                paths[condition.name] = self._keep(mode, plan.rotations[file])
            else:
                plan.check_rotation(mode, condition, rotation)
                paths[condition.name] = own_path
        return ModeSetup(plan, mode, paths, self._delimiters_from(mode, rotation))

    def _keep(self, mode: Mode, rotation: Rotation) -> Path:
        """Named by its digest, so that a changed study never overwrites an earlier rotation."""
        path = self._plan.folder / "rotations" / f"{mode}-{rotation.digest[:12]}.safetensors"
        rotation.save(path, overwrite=True)
        return path

    def _delimiters_from(self, mode: Mode, rotation: Rotation) -> dict[str, str]:
        """A rotation brings its own delimiters, in which the baseline's traces must be looked for too."""
        fitted = rotation.provenance
        if not fitted or Delimiters(fitted.think_open, fitted.think_close) == self._plan.checkpoints.delimiters(mode):
            return {}
        delimiters = {"think_open": fitted.think_open, "think_close": fitted.think_close}
        return {name: text for name, text in delimiters.items() if name not in self._plan.recipe.options.model_args}

    def _run_cell(self, cell: PlannedCell) -> None:
        setup = self._setups[cell.mode]
        model = setup.model(cell.condition)
        with self._progress.running(cell, cell.title, model.world_size):
            results, recorded_mode = setup.cell_run(cell, model).run(model)
        self._record(cell, CellState("finished", results=results, recorded_mode=recorded_mode))
        self._save_manifest()

    def _record(self, cell: PlannedCell, state: CellState) -> None:
        entry = cell.entry(status=state.status)
        if state.status == "finished":
            if cell.condition is UNPRIMED and state.recorded_mode != cell.mode:
                raise R2TError(
                    f"{self._plan.recipe.models['base']} wrote traces on {cell.label} although thinking was off, so it "
                    "has no Base mode. Give a variant that does not think as `model` and this one as "
                    "`reasoning_model`, or add `modes: [reasoning]` to the recipe."
                )
            setup = self._setups[cell.mode]
            command = setup.cell_run(cell, setup.model(cell.condition)).command(
                self._plan.folder / "reruns" / cell.place
            )
            entry = cell.entry(status="finished", folder=f"cells/{cell.place}", results=state.results, command=command)
        self._manifest = self._manifest.with_cell(entry)

    def _expect(self, cell: PlannedCell, answers: int) -> None:
        length = self._cost.length(cell.mode, cell.loaded)
        self._progress.expect(cell, Stage(answers, (cell.label, cell.mode)), length.tokens)

    def _save_manifest(self) -> None:
        if is_first_process():
            self._manifest.save(self._plan.folder)
