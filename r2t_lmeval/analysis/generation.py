"""The generation settings that were in force in a run, as far as its files tell."""

from typing import Any

from r2t_lmeval.analysis.runs import Metric, TaskRun
from r2t_lmeval.engines.settings import BUDGET_NAMES

ANSWER_BUDGET, TRACE_BUDGET = "max_gen_toks", "max_trace_toks"
DEFAULT_BUDGET = 256
HIDDEN_TOP_K = 50
NEUTRAL_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


def settings_in_force(task: TaskRun, other: TaskRun, metric: Metric) -> dict[str, Any]:
    """A stock model records no settings, so what it took from the checkpoint is read from the `other` run."""
    settings = _requested(task) | _recorded(task)
    if not task.setup.r2t:
        settings = _inherited(task, other) | settings
    settings["samples per problem"] = task.samples(metric)
    if settings.get("top_k") == -1:
        settings["top_k"] = 0
    return {key: value for key, value in settings.items() if settings["do_sample"] or key not in NEUTRAL_SAMPLING}


def _requested(task: TaskRun) -> dict[str, Any]:
    """The task's generation arguments, --gen_kwargs included, as lm-eval reads them."""
    settings = dict(task.config.get("generation_kwargs") or {})
    budgets = [budget for name in BUDGET_NAMES if (budget := settings.pop(name, None)) is not None]
    settings[ANSWER_BUDGET] = int(budgets[0]) if budgets else DEFAULT_BUDGET
    until = settings.get("until") or []
    settings["until"] = sorted({until} if isinstance(until, str) else set(until))
    if settings.get("do_sample") is None:
        settings["do_sample"] = float(settings.get("temperature") or 0) > 0
    return settings


def _recorded(task: TaskRun) -> dict[str, object]:
    """What our models say was in force. Stop strings are left to the request: each model adds its own end token."""
    recorded = (task.setup.r2t.get("sampling") or {}).get(task.name, {})
    return {key: value for key, value in recorded.items() if key != "until"}


def _inherited(stock: TaskRun, other: TaskRun) -> dict[str, object]:
    asked = _requested(other)
    unasked = {key: value for key, value in _recorded(other).items() if key not in asked and key != TRACE_BUDGET}
    if stock.setup.backend != "hf":  # Only transformers reads the checkpoint's settings.
        return {key: value for key, value in NEUTRAL_SAMPLING.items() if key in unasked}
    if unasked.get("top_k") == 0:
        unasked["top_k"] = HIDDEN_TOP_K
    return unasked
