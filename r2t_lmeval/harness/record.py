"""The record of a run: `config.r2t` in its results. The models write it, and the analysis reads it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, JsonValue

from r2t_lmeval import legacy
from r2t_lmeval.method.probe import ProbeResult
from r2t_lmeval.method.spec import MethodSpec, Mode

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
