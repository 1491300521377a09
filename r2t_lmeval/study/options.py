"""What `r2t fit`, `r2t probe` and `r2t study` are asked to run."""

import re
from dataclasses import dataclass, field
from typing import Any

from r2t_lmeval.errors import R2TError, check_choice
from r2t_lmeval.method.spec import MethodSpec
from r2t_lmeval.problems import short_label

PROBLEMS_PER_TASK = 30  # Section 4.1.
DEFAULT_SEEDS = (0, 1234, 1234, 1234)  # lm-eval's: for Python, NumPy, torch and few-shot examples.
HARDWARE = ("device", "batch_size", "max_batch_size")
CUSTOM_TASK = "r2t_custom"
BACKENDS = {"hf": "hf-r2t", "vllm": "vllm-r2t"}  # And the lm-eval model of each.
LABEL = re.compile(r"\w[\w.-]{0,99}")
TRACES = ("correct", "all", "wrong")
SET_ELSEWHERE = {
    **dict.fromkeys(("pretrained", "enable_thinking"), "the command's flags or the recipe choose the models and modes"),
    **dict.fromkeys(MethodSpec.treatment_fields(), "it is chosen when a rotation is used, or by a recipe's own keys"),
    **{name: f"pass --{name} instead" for name in HARDWARE},
}


@dataclass(frozen=True)
class TaskSpec:
    task: str
    problems: str | None = None  # A path, or hf://OWNER/NAME.
    repeats: int = 1
    fit: bool = True  # Whether its problems go into the rotation.
    evaluate: bool = True  # Whether it has cells.
    own_metadata: dict[str, object] = field(default_factory=dict)
    name: str | None = None  # In place of its usual label.

    def __post_init__(self) -> None:
        for name in ("problems", "repeats"):
            if name in self.own_metadata:
                raise R2TError(f"Move `{name}` out of the task's `metadata`: it is a key of the task itself.")
        if self.name is not None and not LABEL.fullmatch(self.name):
            raise R2TError(f"The task's name {self.name!r} must suit a folder. Use letters, digits, _, - and dots.")

    @property
    def label(self) -> str:
        return self.name or (short_label(self.problems) if self.problems else self.task)

    @property
    def metadata(self) -> dict[str, object]:
        problems = {"problems": self.problems} if self.problems else {}
        return self.own_metadata | problems | ({"repeats": self.repeats} if self.repeats != 1 else {})


@dataclass(frozen=True)
class RunOptions:
    """Each but the first has the meaning of lm-eval's flag of the same name."""

    backend: str = "hf"
    model_args: dict[str, Any] = field(default_factory=dict)
    gen_kwargs: dict[str, object] = field(default_factory=dict)
    metadata: dict[str, object] = field(default_factory=dict)
    system_instruction: str | None = None
    include_path: str | None = None
    limit: float | None = None
    seed: tuple[int, ...] = DEFAULT_SEEDS
    device: str | None = None
    batch_size: str | None = None
    max_batch_size: int | None = None
    confirm_run_unsafe_code: bool = False

    def __post_init__(self) -> None:
        check_choice("backend", self.backend, BACKENDS)
        for name in self.model_args.keys() & SET_ELSEWHERE.keys():
            raise R2TError(f"Drop {name} from model_args: {SET_ELSEWHERE[name]}.")
        if "repeats" in self.metadata:
            raise R2TError("Drop repeats from --metadata: a fit takes one sample, and a study takes --repeats.")
        if self.limit is not None and not 0 < self.limit < float("inf"):
            raise R2TError(f"limit must be a number of problems, or a fraction of them, above 0, not {self.limit}.")

    @property
    def hardware(self) -> dict[str, object]:
        return {name: value for name in HARDWARE if (value := getattr(self, name)) is not None}
