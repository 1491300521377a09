"""What one run did, for `config.r2t` in its results."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict

from r2t_lmeval.engines.protocol import Activity, Completion, ModelInfo, Request
from r2t_lmeval.engines.settings import Settings
from r2t_lmeval.method.probe import ProbeResult
from r2t_lmeval.method.prompt import RequestBuilder

logger = logging.getLogger(__name__)

STRAY_TRACES = 0.1  # A Base run in which a larger share of a task's samples think is no Base run.


class RunRecord:
    def __init__(self) -> None:
        self.activity = Activity()
        self.counts: Counter[str] = Counter()  # Of requests: primed, unprimed, cached and budget_shrunk.
        self.probe: ProbeResult | None = None
        self._settings: dict[str, Settings] = {}
        self._totals: dict[str, Counter[str]] = defaultdict(Counter)  # By task.
        self._rows_used: dict[str, set[int]] = defaultdict(set)

    def add(self, task: str, settings: Settings, request: Request, completion: Completion, *, primed: bool) -> None:
        self._settings[task] = settings
        self.counts["primed" if primed else "unprimed"] += 1
        self.counts["budget_shrunk"] += request.rules.budget < settings.budget
        totals = self._totals[task]
        totals["samples"] += 1
        totals["tokens"] += len(completion.tokens)
        totals["truncated"] += completion.finish_reason == "length"
        totals["traced"] += completion.traced
        totals["traced_unasked"] += completion.traced and request.rules.block != "open"
        if request.context.primer:
            self._rows_used[task].add(request.context.primer.rows_used)

    def merge(self, others: Sequence["RunRecord"]) -> None:
        """Add the records of the other processes."""
        for other in others:
            self.counts.update(other.counts)
            self.probe = self.probe or other.probe
            self.activity.engines |= other.activity.engines
            self.activity.counters.add(other.activity.counters)
            self._settings |= other._settings
            for task, totals in other._totals.items():
                self._totals[task].update(totals)
                self._rows_used[task] |= other._rows_used[task]

    def summary(self, composer: RequestBuilder, model: ModelInfo, seed: int) -> dict[str, object]:
        counters, engines, rotation = self.activity.counters, self.activity.engines, composer.method.rotation
        mode_asked = "reasoning" if composer.thinking else "base"
        return {
            "backend": model.backend,
            "device": model.device,
            "arithmetic": model.arithmetic,
            "engine": "+".join(sorted(engines)) or "none",
            "engine_reason": "; ".join(engines.values()) or "nothing had to be generated",
            **{name: self.counts[name] for name in ("primed", "unprimed", "cached", "budget_shrunk")},
            "set_aside": counters.preempted,
            "tokens_per_step": counters.tokens / counters.steps if counters.steps else 1.0,
            "mode": "reasoning" if self._thought_unasked() else mode_asked,
            "mode_asked": mode_asked,
            **composer.method.spec.record(),
            "rotation_digest": rotation.digest if rotation else None,
            "chat_template_applied": bool(composer.chat.template),
            "context_length": composer.context_length,
            "seed": seed,
            "sampling": {task: settings.record() for task, settings in self._settings.items()},
            "tasks": {task: self._task_summary(task, composer) for task in self._totals},
            "probe": asdict(self.probe) if self.probe else None,
        }

    def log(self, composer: RequestBuilder) -> None:
        logger.info(
            "%d requests were primed and %d were not (log-likelihood requests never are); %d came from the cache.",
            self.counts["primed"],
            self.counts["unprimed"],
            self.counts["cached"],
        )
        for task, totals in self._totals.items():
            if totals["truncated"]:
                logger.info("%s: %d of %d samples ran out of budget.", task, totals["truncated"], totals["samples"])
        if not composer.thinking and self._thought_unasked():
            logger.warning("The model wrote traces although thinking was off, so the run is recorded as Reasoning.")

    def _thought_unasked(self) -> bool:
        return any(totals["traced_unasked"] > STRAY_TRACES * totals["samples"] for totals in self._totals.values())

    def _task_summary(self, task: str, composer: RequestBuilder) -> dict[str, float | None]:
        """Where problems differ in the rows that they use, those of the problem that used fewest."""
        totals, rotation = self._totals[task], composer.method.rotation
        used = min(self._rows_used[task], default=None)
        return {
            **{name: totals[name] / totals["samples"] for name in ("tokens", "truncated", "traced")},
            "rows_used": used,
            "rows_left_out": len(rotation.inputs) - used if rotation and used else None,
        }
