"""The record of a run: `config.r2t` in its results. The models write it, and the analysis reads it."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, JsonValue

from r2t_lmeval import legacy
from r2t_lmeval.engines.delimiters import STRAY_TRACES
from r2t_lmeval.engines.protocol import Activity, Completion, Request
from r2t_lmeval.method.probe import ProbeResult
from r2t_lmeval.method.spec import MethodSpec, Mode

if TYPE_CHECKING:  # The analysis reads records, and must not load torch.
    from r2t_lmeval.engines.identity import ModelInfo
    from r2t_lmeval.method.prompt import Prompt, RequestBuilder

logger = logging.getLogger(__name__)

# Two runs can be compared if they agree in their setup. They may differ in treatment. An outcome is whatever then
# happened: the treatment may have caused it, so it is reported and never withholds a verdict.
Role = Literal["setup", "treatment", "outcome"]


class TaskRecord(BaseModel):
    """One task's outcomes. Each share is of its samples."""

    tokens: float  # The mean.
    truncated: float
    traced: float
    forced: float = 0.0  # Traces that think_budget closed.
    # Of the rotation, for the problem that used fewest.
    rows_used: int | None = None
    rows_left_out: int | None = None


class RunRecord(BaseModel):
    # The method's arguments in force. Each has its role from `MethodSpec`, and is stored under its own name.
    method: dict[str, JsonValue] = {}

    backend: Annotated[str, "setup"] = "hf"
    arithmetic: Annotated[str | None, "setup"] = None  # The dtype that the model computed in.
    # The mode that was asked for, unless the model thought in Base mode with no treatment at all.
    mode: Annotated[Mode, "setup"]
    mode_asked: Annotated[Mode, "setup"]
    chat_template_applied: Annotated[bool, "setup"] = True
    context_length: Annotated[int | None, "setup"] = None
    sampling: Annotated[dict[str, dict[str, Any]], "setup"] = {}  # The generation settings, by task.

    rotation_digest: Annotated[str | None, "treatment"] = None
    traces: Annotated[str | None, "treatment"] = None  # Those that the rotation was fitted on: correct, wrong or all.
    seed: Annotated[int | None, "treatment"] = None

    device: Annotated[str, "outcome"] = ""
    engine: Annotated[str, "outcome"] = "none"
    engine_reason: Annotated[str, "outcome"] = ""
    primed: Annotated[int, "outcome"] = 0  # These five count requests.
    unprimed: Annotated[int, "outcome"] = 0
    cached: Annotated[int, "outcome"] = 0
    budget_shrunk: Annotated[int, "outcome"] = 0
    set_aside: Annotated[int, "outcome"] = 0
    generated_tokens: Annotated[int | None, "outcome"] = None  # By this run, and not taken from a cache.
    tokens_per_step: Annotated[float, "outcome"] = 1.0
    tasks: Annotated[dict[str, TaskRecord], "outcome"] = {}
    probe: Annotated[ProbeResult | None, "outcome"] = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Read what this release or an earlier one wrote."""
        method = {name: stored[name] for name in MethodSpec.model_fields if name in stored}
        return cls.model_validate(legacy.upgrade_record(stored) | {"method": method})

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"method"}) | self.method

    def values(self, role: Role) -> dict[str, Any]:
        """The fields that have this role. One that is not in force, or that an earlier release lacked, is left out."""
        own = [name for name, field in type(self).model_fields.items() if role in field.metadata]
        method = {"setup": MethodSpec.shared_fields(), "treatment": MethodSpec.treatment_fields(), "outcome": ()}[role]
        values = {name: self.method.get(name) for name in method} | {name: getattr(self, name) for name in own}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def treatment(self) -> dict[str, JsonValue]:
        """The method's arguments that set the run apart from the baseline, which has none."""
        return {name: value for name, value in self.values("treatment").items() if name in self.method}

    def log(self) -> None:
        logger.info(
            "%d requests were primed and %d were not (log-likelihood requests never are); %d came from the cache.",
            self.primed,
            self.unprimed,
            self.cached,
        )
        for name, task in self.tasks.items():
            if task.truncated:
                logger.info("%s: %.3g%% of the samples ran out of budget.", name, 100 * task.truncated)
        if self.mode != self.mode_asked:
            logger.warning("The model wrote traces although thinking was off, so the run is recorded as Reasoning.")


class Tally:
    """Counts what happens during a run, for its record."""

    def __init__(self) -> None:
        self.activity = Activity()
        self.counts: Counter[str] = Counter()  # Under the names of the record's fields.
        self.probe: ProbeResult | None = None
        self._sampling: dict[str, dict[str, object]] = {}
        self._samples: dict[str, Counter[str]] = defaultdict(Counter)  # Totals, by task.
        self._rows_used: dict[str, set[int]] = defaultdict(set)

    def add(self, task: str, builder: RequestBuilder, prompt: Prompt, request: Request, completion: Completion) -> None:
        self._sampling[task] = self._sampling.get(task) or prompt.settings.record()
        self.counts["primed" if builder.spec.has_block else "unprimed"] += 1
        self.counts["budget_shrunk"] += request.rules.budget < prompt.settings.budget
        self._samples[task].update(
            samples=1,
            tokens=len(completion.tokens),
            truncated=completion.finish_reason == "length",
            traced=completion.traced,
            forced=completion.forced,
        )
        if request.context.primer and builder.method.rotation:
            self._rows_used[task].add(request.context.primer.rows_used)

    def merge(self, others: Sequence[Tally]) -> None:
        """Add the tallies of the other processes."""
        for other in others:
            self.counts.update(other.counts)
            self.probe = self.probe or other.probe
            self.activity.add(other.activity)
            self._sampling |= other._sampling
            for task, totals in other._samples.items():
                self._samples[task].update(totals)
                self._rows_used[task] |= other._rows_used[task]

    def record(self, builder: RequestBuilder, model: ModelInfo, seed: int) -> RunRecord:
        activity, rotation = self.activity, builder.method.rotation
        tasks = {}
        for task, totals in self._samples.items():
            means = {name: totals[name] / totals["samples"] for name in ("tokens", "truncated", "traced", "forced")}
            used = min(self._rows_used[task], default=None)
            left_out = len(rotation.inputs) - used if rotation and used else None
            tasks[task] = TaskRecord(**means, rows_used=used, rows_left_out=left_out)
        # If a treatment makes the model think, that is its effect.
        thinks_unasked = not builder.spec.treatment() and any(task.traced > STRAY_TRACES for task in tasks.values())
        return RunRecord(
            method=builder.spec.record(),
            backend=model.backend,
            arithmetic=model.compute_dtype,
            mode="reasoning" if thinks_unasked else builder.mode,
            mode_asked=builder.mode,
            chat_template_applied=bool(builder.chat.template),
            context_length=builder.context_length,
            sampling=self._sampling,
            rotation_digest=rotation.digest if rotation else None,
            traces=rotation.provenance.traces if rotation and rotation.provenance else None,
            seed=seed,
            device=model.device,
            engine="+".join(sorted(activity.engines)) or "none",
            engine_reason="; ".join(activity.engines.values()) or "nothing had to be generated",
            set_aside=activity.counters.preempted,
            generated_tokens=activity.generated_tokens,
            tokens_per_step=activity.counters.tokens / activity.counters.steps if activity.counters.steps else 1.0,
            tasks=tasks,
            probe=self.probe,
            **self.counts,
        )
