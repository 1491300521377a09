"""The ways in which a study primes its model: not at all, R2T, the controls and the sweeps."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from r2t_lmeval.analysis.manifest import BASELINE, R2T
from r2t_lmeval.errors import R2TError
from r2t_lmeval.method.spec import CONTROLS, USER_FUNCTION, MethodSpec

MAX_CONDITIONS = 256
MAX_FOLDER_NAME = 120

MethodArguments = dict[str, Any]


@dataclass(frozen=True)
class Condition:
    name: str
    folder: str  # Its part of the name of each cell's folder.
    arguments: MethodArguments = field(default_factory=dict)  # The method's. With no `rotation`, it takes the study's.
    control: bool = False  # Whether it is R2T with another vector in place of the rotated one.

    @property
    def is_main(self) -> bool:
        return self.name in (BASELINE, R2T)


UNPRIMED = Condition(BASELINE, "baseline")


def expand_conditions(common: MethodArguments, entries: Sequence[MethodArguments]) -> list[Condition]:
    """The baseline, R2T with the `common` arguments, and each entry's changes to it. A list as a value is a sweep."""
    count = sum(math.prod(map(len, _sweeps(entry).values())) for entry in entries)
    if count > MAX_CONDITIONS:
        raise R2TError(f"The sweeps make {count:,} conditions, and the limit is {MAX_CONDITIONS}. Sweep fewer values.")
    main = _validated(common)
    conditions = [UNPRIMED, Condition(R2T, f"r2t-{main['solver']}", main)]
    for entry in entries:
        for name, chosen in _points(entry):
            arguments = _validated(common | chosen)
            is_repeat = any(MethodSpec(**arguments) == MethodSpec(**each.arguments) for each in conditions[1:])
            if name or not is_repeat:
                conditions.append(_condition(name, arguments, main))
    _check_names(conditions)
    return conditions


def _sweeps(entry: MethodArguments) -> dict[str, list[object]]:
    return {name: values for name, values in entry.items() if isinstance(values, list)}


def _points(entry: MethodArguments) -> list[tuple[str | None, MethodArguments]]:
    """Each combination of the entry's swept values, with its name if the entry has one."""
    name, sweeps = entry.get("name"), _sweeps(entry)
    fixed = {key: value for key, value in entry.items() if key != "name"}
    if not fixed or not all(sweeps.values()):
        raise R2TError(f"The condition {entry} changes nothing. Give it a method argument, as in {{scale: [0.5, 2]}}.")
    points = [dict(zip(sweeps, values, strict=True)) for values in product(*sweeps.values())]
    return [(f"{name} ({_describe(point)})" if name and point else name, fixed | point) for point in points]


def _validated(arguments: MethodArguments) -> MethodArguments:
    return MethodSpec.parse(arguments).model_dump(mode="json", include=set(arguments))


def _condition(name: str | None, arguments: MethodArguments, main: MethodArguments) -> Condition:
    usual = MethodSpec(**main).model_dump(mode="json")
    changes = {key: value for key, value in arguments.items() if value != usual[key]}
    is_control = list(changes) == ["primer"] and changes["primer"] in CONTROLS
    if not name and list(changes) == ["solver"]:
        return Condition(f"{R2T} ({changes['solver']})", f"r2t-{changes['solver']}", arguments)
    name = name or _describe(changes)
    folder = re.sub(r"[^\w.=+-]+", "_", name)[:MAX_FOLDER_NAME]
    return Condition(name, f"control-{folder}" if is_control else folder, arguments, is_control)


def _describe(arguments: Mapping[str, object]) -> str:
    """As in `soft, scale=0.5`."""

    def word(name: str, value: object) -> str:
        if name == "primer":
            function = USER_FUNCTION.fullmatch(str(value))
            return function["name"] if function else str(value)
        if name == "rotation":
            value = Path(str(value)).stem
        return f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"

    return ", ".join(word(name, value) for name, value in arguments.items())


def _check_names(conditions: Sequence[Condition]) -> None:
    seen: set[str] = set()
    for condition in conditions:
        names = {condition.name.casefold(), condition.folder.casefold()}  # Some file systems ignore case.
        if names & seen:
            raise R2TError(f"Two conditions would be called {condition.name!r}. Give each a `name` of its own.")
        seen |= names
