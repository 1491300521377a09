"""The method's arguments, declared once.

Parsing, recipes, the run's record and compare's confounds all derive from these fields. The cache needs no word of
them, since it is keyed by the tokens and vectors that they produce.
"""

import datetime
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from r2t_lmeval.engines.delimiters import FAMILIES
from r2t_lmeval.errors import R2TError, check_choice

CONTROLS = ("mean", "input", "random", "shuffled", "empty")
PRIMERS = ("rotated", "soft", *CONTROLS)
USER_FUNCTION = re.compile(r"(?P<file>.+\.py):(?P<name>\w+)")

Mode = Literal["base", "reasoning"]
MODES: tuple[Mode, ...] = ("base", "reasoning")
Layout = Literal["closed", "open"]
Solver = Literal["nearest", "svd"]
Pairs = Literal["examples", "dataset_means"]
HoldOut = Literal["benchmark", "problem"]

MAX_WAITS = 64
ROTATION_FIELDS = ("solver", "pairs", "max_pairs", "hold_out", "drop_outliers")  # They act on a rotation alone.
SHARED = "shared"  # Marks a field that a baseline has too. Every other field is part of the treatment.


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("some text is needed")
    return text


def _not_a_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


Text = Annotated[str, BeforeValidator(str)]  # lm-eval turns what looks like a number into one.
Words = Annotated[Text, AfterValidator(_not_blank)]
Date = Annotated[datetime.date, BeforeValidator(lambda value: datetime.date.fromisoformat(str(value)))]
Count = Annotated[int, BeforeValidator(_not_a_truth_value)]


class MethodSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    rotation: str | None = None  # Its file.
    primer: str = "rotated"
    layout: Layout = "closed"
    solver: Solver | None = None  # None is the rotation's own, as for `pairs`.
    pairs: Pairs | None = None
    scale: Annotated[float, BeforeValidator(_not_a_truth_value), Field(allow_inf_nan=False)] = 1.0
    max_pairs: Annotated[int, Field(ge=2)] | None = None
    hold_out: HoldOut = "benchmark"
    drop_outliers: Annotated[Count, Field(ge=0)] = 0
    think_text: Text | None = None
    answer_text: Words | None = None
    think_budget: Annotated[Count, Field(ge=1)] | None = None
    waits: Annotated[Count, Field(ge=0, le=MAX_WAITS)] = 0
    wait_text: Words = "Wait"

    enable_thinking: Annotated[bool | None, SHARED] = None
    think_open: Annotated[Text | None, SHARED] = None
    think_close: Annotated[Text | None, SHARED] = None
    chat_date: Annotated[Date | None, SHARED] = None

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> Self:
        """Validate a user's arguments, with errors that name the cure."""
        for name in arguments:
            check_choice("method argument", name, cls.model_fields)
        try:
            return cls(**arguments)
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            if fault["type"] == "literal_error":
                check_choice(name, fault["input"], _choices(cls.model_fields[name].annotation))
            cause = fault["msg"].removeprefix("Value error, ")
            raise R2TError(f"{name}={fault['input']!r} is not valid: {cause[0].lower()}{cause[1:]}.") from error

    @classmethod
    def treatment_fields(cls) -> tuple[str, ...]:
        """The fields that say how a run is primed."""
        return tuple(name for name in cls.model_fields if name not in cls.shared_fields())

    @classmethod
    def shared_fields(cls) -> tuple[str, ...]:
        """The fields on which two runs must agree if they are to be compared."""
        return tuple(name for name, field in cls.model_fields.items() if SHARED in field.metadata)

    @property
    def has_block(self) -> bool:
        """Whether the prompt is followed by a think block of ours, in place of the template's."""
        return self.rotation is not None or self.primer != "rotated" or self.think_text is not None

    @property
    def has_vectors(self) -> bool:
        return self.has_block and self.primer != "empty" and self.think_text is None

    @property
    def needs_fit(self) -> bool:
        """Whether it cannot run without a rotation. A user's function is given one only if there is one."""
        is_built_in = self.primer in PRIMERS and self.primer != "empty" and self.think_text is None
        return is_built_in or self.drop_outliers > 0

    def treatment(self) -> dict[str, Any]:
        """The treatment's fields that are in force, as JSON values. The baseline has none.

        A field that is not listed here is in force unless it has its default.
        """
        in_force = dict.fromkeys(self.model_dump(exclude_defaults=True), True) | {
            **dict.fromkeys(ROTATION_FIELDS, self.rotation is not None),
            "primer": self.has_block and self.think_text is None,
            "layout": self.has_block,
            "scale": self.has_vectors,
            "wait_text": self.waits > 0,
        }
        values = self.model_dump(mode="json", include=set(self.treatment_fields()), exclude_none=True)
        return {name: value for name, value in values.items() if in_force.get(name)}

    def record(self) -> dict[str, Any]:
        """Every field as a JSON value, with None for those that are not in force."""
        shared = self.model_dump(mode="json", include=set(self.shared_fields()))
        return dict.fromkeys(self.treatment_fields()) | self.treatment() | shared

    @model_validator(mode="after")
    def _check_texts(self) -> Self:
        if self.think_text is not None and self.primer != "rotated":
            raise R2TError(f"think_text takes the vector's place, and so does primer={self.primer}. Keep one of them.")
        closers = [family.close_marker for family in FAMILIES] + [(self.think_close or "").strip()]
        if self.waits and any(closer and closer in self.wait_text for closer in closers):
            raise R2TError(f"wait_text={self.wait_text!r} replaces a closer, so it cannot hold one. Give other text.")
        return self

    @field_validator("primer")
    @classmethod
    def _check_primer(cls, primer: str) -> str:
        if primer.endswith(".py"):
            raise R2TError(f"Name the function in that file too: primer={primer}:NAME.")
        if not USER_FUNCTION.fullmatch(primer):
            check_choice("primer", primer, PRIMERS)
        return primer


def _choices(annotation: object) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [choice for part in get_args(annotation) for choice in _choices(part)]
