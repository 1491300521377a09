"""What a study should cost, and what it could find."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from r2t_lmeval.analysis.manifest import BASELINE
from r2t_lmeval.analysis.runs import load_run
from r2t_lmeval.analysis.statistics import detectable_effects
from r2t_lmeval.engines.devices import default_device, describe_device
from r2t_lmeval.engines.settings import budget_in
from r2t_lmeval.errors import R2TError
from r2t_lmeval.harness import patches
from r2t_lmeval.harness.task import R2TTask
from r2t_lmeval.method.spec import Mode
from r2t_lmeval.study.options import BACKENDS
from r2t_lmeval.study.plan import Plan
from r2t_lmeval.study.task_loading import LoadedTask

ASSUMED_TOKENS = {"base": 1000, "reasoning": 8000}


@dataclass(frozen=True)
class Length:
    """The tokens to expect in one answer."""

    tokens: float
    source: str


class Cost:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._measured = self._measure_earlier_run()

    def length(self, mode: Mode, loaded: LoadedTask) -> Length:
        label, paper = loaded.spec.label, self._plan.recipe.paper
        if (label, mode) in self._measured:
            length = Length(self._measured[label, mode], "as measured in this folder")
        elif tokens := paper.get(label, {}).get(mode, {}).get("tokens"):
            length = Length(tokens, "as in the paper")
        else:
            length = Length(ASSUMED_TOKENS[mode], "assumed")
        budget = _budget(mode, loaded)
        return Length(budget, "assumed: the whole budget") if budget and budget < length.tokens else length

    def problems_tried(self, loaded: LoadedTask) -> int:
        """For the fit."""
        return min(loaded.problems, self._plan.recipe.problems_per_task)

    def fit_tokens(self, tasks: Sequence[LoadedTask]) -> float:
        return sum(self.problems_tried(each) * self.length("reasoning", each).tokens for each in tasks)

    def to_text(self) -> str:
        plan, recipe = self._plan, self._plan.recipe
        device = describe_device(recipe.options.device or default_device())
        lines = [f"Study {recipe.name}, with {BACKENDS[recipe.options.backend]} on {device}, into {plan.folder}"]
        if plan.fit_tasks:
            tried = ", ".join(f"{self.problems_tried(each)} of {each.spec.label}" for each in plan.fit_tasks)
            lines.append(f"  fit: on the traces of {recipe.models['reasoning']}, trying {tried}")
        for mode in recipe.modes:
            lines += self._mode_lines(mode)
        answers = sum(cell.answers for cell in plan.cells)
        total = f"  {len(plan.cells)} cells, {answers:,} answers, about {_rounded(self._total_tokens())} tokens"
        lines.append(total + (", of which those in the cache are not generated again" if self._measured else ""))
        return "\n".join(lines)

    def _mode_lines(self, mode: Mode) -> list[str]:
        plan, recipe = self._plan, self._plan.recipe
        settings = ", ".join(f"{name}={value!r}" for name, value in recipe.options_for(mode).gen_kwargs.items())
        lines = [f"  {mode}: {recipe.models[mode]}" + (f", with {settings}" if settings else "")]
        if mode in plan.reused:
            lines.append(f"    rotation: {plan.reused[mode]}")
        lines.append(f"    conditions: {'; '.join(condition.name for condition in plan.conditions[mode])}")
        for each in plan.tasks[mode]:
            length = self.length(mode, each)
            size = f"{each.problems} problems x {each.spec.repeats}"
            lines.append(f"    {each.spec.label}: {size}, of {length.tokens:,.0f} tokens ({length.source})")
        sizes = {each.spec.label: (each.problems, each.spec.repeats) for each in plan.tasks[mode]}
        return [*lines, f"    {detectable_effects(sizes, modes=len(recipe.modes)).to_text()}"]

    def _total_tokens(self) -> float:
        plan = self._plan
        # A fit's traces are the first samples of the Reasoning baselines, where the study has those.
        fit_only = [each for each in plan.fit_tasks if not each.spec.evaluate or "reasoning" not in plan.tasks]
        cells = sum(cell.answers * self.length(cell.mode, cell.loaded).tokens for cell in plan.cells)
        return cells + self.fit_tokens(fit_only)

    def _measure_earlier_run(self) -> dict[tuple[str, Mode], float]:
        """The mean length of each finished baseline's answers, by task and mode."""
        plan, measured = self._plan, {}
        if plan.earlier is None:
            return {}
        for cell in plan.earlier.cells:
            is_same_model = plan.earlier.models[cell.mode] == plan.recipe.models[cell.mode]
            if cell.condition == BASELINE and cell.folder and is_same_model:
                with suppress(R2TError):  # A damaged cell tells nothing.
                    record = load_run(plan.folder / cell.folder / (cell.results or "")).record
                    if record and (task := record.tasks.get(cell.lm_eval_task)) and task.tokens:
                        measured[cell.task, cell.mode] = task.tokens
        return measured


def _budget(mode: Mode, loaded: LoadedTask) -> float | None:
    """A stock task's own budget does not bound a trace."""
    task = loaded.task
    budget = budget_in(patches.cli_gen_kwargs(task))
    if budget is None and (mode == "base" or isinstance(task, R2TTask)):
        budget = budget_in(task.config.generation_kwargs)
    return budget if isinstance(budget, int | float) else None


def _rounded(tokens: float) -> str:
    """To two figures, since it is an estimate."""
    rounded = float(f"{tokens:.2g}")
    return f"{rounded / 1e6:g} million" if rounded >= 1e6 else f"{rounded:,.0f}"
