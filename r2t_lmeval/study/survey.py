"""Finding out, before a mode's cells run, which are finished, which need no run, and which would derail."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lm_eval.api.instance import Instance

from r2t_lmeval.analysis.manifest import Status
from r2t_lmeval.engines.protocol import Request
from r2t_lmeval.harness.primed_lm import PrimedLM
from r2t_lmeval.harness.prompts import questions_of
from r2t_lmeval.method.primer import Method
from r2t_lmeval.method.probe import ProbeResult
from r2t_lmeval.method.spec import Mode
from r2t_lmeval.study.cells import CellRun
from r2t_lmeval.study.conditions import UNPRIMED, Condition
from r2t_lmeval.study.plan import Plan, PlannedCell
from r2t_lmeval.study.probing import probe
from r2t_lmeval.study.task_loading import LoadedTask, begin_run


@dataclass(frozen=True)
class CellState:
    status: Status
    missing: int = 0  # The answers that the cache lacks.
    results: str | None = None  # A finished cell's results file.
    recorded_mode: str | None = None


@dataclass(frozen=True)
class Survey:
    states: dict[str, CellState]  # By each cell's place.
    probes: dict[str, ProbeResult]  # By condition.


@dataclass(frozen=True)
class ModeSetup:
    """How to run each condition of one mode, once its rotations are on disk."""

    plan: Plan
    mode: Mode
    rotation_paths: dict[str, Path]  # By primed condition.
    shared: dict[str, Any] = field(default_factory=dict)  # Method arguments that the baseline takes too.

    @cached_property
    def methods(self) -> dict[str, Method]:
        """Loaded once, so that editing a user's function does not change it in the middle of a study."""
        conditions = self.plan.conditions[self.mode]
        return {each.name: self.plan.checkpoints.method(self.mode, **self._arguments(each)) for each in conditions}

    def model(self, condition: Condition) -> PrimedLM:
        return self.plan.checkpoints.get(self.mode, self.methods[condition.name])

    def cell_run(self, cell: PlannedCell, model: PrimedLM) -> CellRun:
        recipe = self.plan.recipe
        model_args = {"pretrained": recipe.models[self.mode], "enable_thinking": self.mode == "reasoning"}
        model_args |= self._arguments(cell.condition) | recipe.options.model_args
        if model.builder.spec.chat_date:
            model_args["chat_date"] = model.builder.spec.chat_date.isoformat()
        return CellRun(cell.loaded, model_args, self.plan.folder / "cells" / cell.place)

    def _arguments(self, condition: Condition) -> dict[str, Any]:
        return condition.arguments | self.shared | {"rotation": str(self.rotation_paths.get(condition.name, "none"))}


def survey(setup: ModeSetup) -> Survey:
    plan, tasks = setup.plan, setup.plan.tasks[setup.mode]
    cells = [cell for cell in plan.cells if cell.mode == setup.mode]
    begin_run(setup.model(UNPRIMED), tasks)
    instances = {loaded: _samples(loaded, setup.model(UNPRIMED)) for loaded in tasks}
    states = {cell.place: _state(setup, cell, instances[cell.loaded]) for cell in cells}

    unfinished = {cell.condition.name for cell in cells if states[cell.place].missing}
    primed = {name: method for name, method in setup.methods.items() if method.rotation}
    model = setup.model(UNPRIMED)
    probes = probe(model, tasks, {name: primed[name] for name in primed if name not in unfinished}, only_saved=True)
    probes |= probe(model, tasks, {name: primed[name] for name in primed if name in unfinished})
    for cell in cells:
        probed = probes.get(cell.condition.name)
        if probed and probed.derailed and states[cell.place].missing and not plan.recipe.run_derailed:
            states[cell.place] = CellState("derailed")
    return Survey(states, {name: probes[name] for name in primed if name in probes})


def _samples(loaded: LoadedTask, model: PrimedLM) -> list[Instance]:
    """lm-eval repeats an instance for each of its samples."""
    return [instance for instance in loaded.instances(model) for _ in range(instance.repeats)]


def _state(setup: ModeSetup, cell: PlannedCell, instances: Sequence[Instance]) -> CellState:
    model = setup.model(cell.condition)
    if run := setup.cell_run(cell, model).finished_run(model):
        return CellState("finished", results=run.path.name, recorded_mode=run.mode)
    if model.method.rotation:
        model.builder.priming.prepare(questions_of(cell.loaded.task))
    requests = model.compose(instances)
    missing = len(requests) - len(model.pipeline.complete(model.builder, requests, only_saved=True))
    has_no_vectors = cell.condition is not UNPRIMED and not any(request.context.primer for request in requests)
    if has_no_vectors and _tokens(requests) == _tokens(setup.model(UNPRIMED).compose(instances)):
        return CellState("same")
    return CellState("pending", missing)


def _tokens(requests: Sequence[Request]) -> list[tuple[int, ...]]:
    return [request.context.tokens for request in requests]
