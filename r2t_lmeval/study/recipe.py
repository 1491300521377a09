"""A recipe: the YAML file that describes a study, and the conditions that it asks for in each mode."""

import math
import re
import reprlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, ClassVar

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic import ValidationInfo as Info

from r2t_lmeval import demo
from r2t_lmeval.analysis.manifest import BASELINE, R2T
from r2t_lmeval.digest import digest
from r2t_lmeval.engines.settings import is_greedy
from r2t_lmeval.errors import R2TError, check_choice, check_count
from r2t_lmeval.files import MEGABYTE, read_text, shipped_folder
from r2t_lmeval.method.primer import Method, load_function
from r2t_lmeval.method.rotation import Rotation
from r2t_lmeval.method.spec import CONTROLS, MODES, USER_FUNCTION, MethodSpec, Mode
from r2t_lmeval.problems import is_hub_name
from r2t_lmeval.study.options import CUSTOM_TASK, DEFAULT_SEEDS, PROBLEMS_PER_TASK, RunOptions, TaskSpec

SIZE_LIMIT = MEGABYTE
MAX_CONDITIONS = 256
MAX_FOLDER_NAME = 120
MAX_TEXT = 30  # In a condition's name.
NONE, FITTED = "none", "fitted"  # A rotation is one of these, or a file.
OPTION_KEYS = ("system_instruction", "gen_kwargs")  # What a condition may set beside the method's arguments.
TEXT_KEYS = ("name", "think_text", "answer_text", "wait_text", "system_instruction")
BEYOND_THE_PAPER = ("drop_outliers", "answer_text", "think_budget", "waits", *OPTION_KEYS)  # Never plain R2T.
PAPER_COLUMNS = ("base", "base_r2t", "reasoning", "reasoning_r2t")

Arguments = dict[str, Any]
Point = tuple[Arguments, Arguments, bool]  # A condition as it was typed, its swept values, and whether it is a control.


class StrictLoader(yaml.SafeLoader):
    """YAML takes repeated and valueless keys in silence, and lets aliases grow a small file without bound."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise R2TError(f"Line {self.line + 1} uses a YAML alias. Write the value out.")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            where = f"`{key.value}` in line {key.start_mark.line + 1}"
            if _spelling(key.value) in seen:
                raise R2TError(f"{where} is given twice. Keep one.")
            if node.flow_style and value.start_mark.index == value.end_mark.index:  # As in {a:1} and {a: 32,768}.
                raise R2TError(f"{where} has no value. Put a space after each colon, and no comma in a number.")
            seen.add(_spelling(key.value))
        return super().construct_mapping(node, deep)


def _spelling(key: object) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


def _plain_keys(mapping: object, known: Collection[str], info: Info) -> Arguments:
    """Return `mapping` under its keys' plain spellings, less the keys left blank, and with whole paths."""
    if not isinstance(mapping, dict):
        raise R2TError(f"Expected `key: value` lines, with keys among {', '.join(known)}, not {reprlib.repr(mapping)}.")
    given = {_spelling(key): value for key, value in mapping.items()}
    for key in given:
        check_choice("key", key, known)
    return {key: _with_paths(key, value, info) for key, value in given.items() if value is not None}


def _with_paths(key: str, value: object, info: Info) -> object:
    if isinstance(value, list):
        return [_with_paths(key, each, info) for each in value]
    if key == "rotation" and isinstance(value, dict):
        return {mode: _with_paths(key, file, info) for mode, file in _plain_keys(value, MODES, info).items()}
    if key == "rotation":
        return NONE if str(value).lower() == NONE else _located(str(value), info)
    if key == "primer" and (function := USER_FUNCTION.fullmatch(str(value))):
        return f"{_located(function['file'], info)}:{function['name']}"
    return value


def _located(file: str, info: Info) -> str:
    """A file's path from the recipe's folder, unless it is on the Hub."""
    return file if is_hub_name(file) else str(Path(str(info.context), Path(file).expanduser()).resolve())


def _nearby(name: str, info: Info) -> str:
    """The path of what `name` names beside the recipe, if anything is there."""
    return _located(name, info) if Path(_located(name, info)).exists() else name


def _modes(typed: object) -> list[Mode]:
    modes = [str(mode).lower() for mode in (typed if isinstance(typed, list) and typed else [typed])]
    for mode in modes:
        check_choice("mode", mode, MODES)
    return [mode for mode in MODES if mode in modes]


def _entry(typed: object, info: Info) -> Arguments:
    """One item of `conditions` or `controls`."""
    if info.field_name == "controls" and isinstance(typed, str):
        check_choice("control", typed, (*CONTROLS, "soft"))
        typed = {"primer": typed}
    entry = _plain_keys(typed, ("name", "modes", *MethodSpec.treatment_fields(), *OPTION_KEYS), info)
    if isinstance(typed, dict) and len(entry) < len(typed):
        raise R2TError(f"The condition {typed} leaves a key blank. Give it a value, as in `rotation: none`.")
    if not entry.keys() - {"name", "modes"} or [] in entry.values():
        raise R2TError(f"The condition {entry} changes nothing. Give it a method argument, as in {{scale: [0.5, 2]}}.")
    return entry | {"modes": _modes(entry.get("modes", list(MODES)))}


class Section(BaseModel):
    """A mapping that a person typed, in which nothing is dropped or misread in silence."""

    model_config = ConfigDict(strict=True, extra="allow")
    other_keys: ClassVar[Collection[str]] = ()

    @model_validator(mode="before")
    @classmethod
    def _with_plain_keys(cls, mapping: object, info: Info) -> Arguments:
        return _plain_keys(mapping, [*cls.model_fields, *cls.other_keys], info)


Count = Annotated[int, Field(ge=1)]
Nearby = Annotated[str, AfterValidator(_nearby)]
Entries = list[Annotated[Arguments, BeforeValidator(_entry)]]
Figures = Annotated[dict[str, float], BeforeValidator(lambda typed, info: _plain_keys(typed, ("acc", "tokens"), info))]
PaperRow = Annotated[dict[str, Figures], BeforeValidator(lambda typed, info: _plain_keys(typed, PAPER_COLUMNS, info))]


class TaskEntry(Section):
    task: str = CUSTOM_TASK
    problems: Annotated[str, AfterValidator(_located)] | None = None
    name: str | None = None
    repeats: Count | None = None
    fit: bool = True
    eval: bool = True
    metadata: Arguments = {}


class RecipeFile(Section):
    """Its other keys are method arguments for R2T, and for every condition that changes R2T."""

    other_keys = sorted({*MethodSpec.treatment_fields()} - {"rotation", "primer", "think_text", "wait_text"})

    model: Nearby = ""
    reasoning_model: Nearby = ""
    modes: Annotated[list[Mode], BeforeValidator(_modes)] = list(MODES)
    tasks: list[Annotated[TaskEntry, BeforeValidator(lambda each: {"task": each} if isinstance(each, str) else each)]]
    rotation: str | dict[Mode, str] = {}
    solvers: list[str] = []
    controls: Entries = []
    conditions: Entries = []
    run_derailed: bool = False
    repeats: Count = 1
    problems_per_task: Count = PROBLEMS_PER_TASK
    backend: str = "hf"
    model_args: Arguments = {}
    gen_kwargs: Arguments = {}
    base_gen_kwargs: Arguments = {}
    reasoning_gen_kwargs: Arguments = {}
    system_instruction: str | None = None
    include_path: Nearby | None = None
    limit: float | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    note: str = ""
    paper: dict[str, PaperRow] = {}


@dataclass(frozen=True, eq=False)
class Condition:
    name: str
    folder: str  # Its part of the name of each cell's folder.
    rotation: str = NONE
    method: Arguments = field(default_factory=dict)  # The method's other arguments that are in force.
    options: Arguments = field(default_factory=dict)  # Those of OPTION_KEYS that it sets.
    control: bool = False  # Whether R2T is tested against it.
    is_main: bool = False  # The baseline and R2T are, and run first.

    @property
    def key(self) -> str:
        """The manifest knows the main condition as R2T, and a report adds its arguments to that."""
        return R2T if self.is_main and self.method else self.name

    def clashes_with(self, other: Condition) -> bool:
        return self.name == other.name or self.folder.casefold() == other.folder.casefold()


UNTREATED = Condition(BASELINE, "baseline", is_main=True)


class Recipe:
    """A recipe file under the command line's `flags`, which win over it."""

    def __init__(self, name: str, file: RecipeFile, flags: Mapping[str, Any]) -> None:
        self.name, self.file, self._flags = name, file, flags
        own: dict[Mode, str] = {"base": file.model, "reasoning": file.reasoning_model or file.model}
        self.models = {mode: flags.get("model", own[mode]) for mode in MODES}
        self.models["reasoning"] = flags.get("reasoning_model", self.models["reasoning"])
        self.paper = file.paper if self.models == own else {}  # Its figures are those of its own models.
        self.modes = _modes(flags.get("modes", file.modes))
        self.options = self.options_for("reasoning")  # The modes differ only in their gen_kwargs.
        self.tasks = [self._task(entry) for entry in file.tasks]
        if not all(self.models[mode] for mode in self.modes):
            raise R2TError("No model is named. Add `model: NAME`, or pass --model.")
        if not any(spec.evaluate for spec in self.tasks):
            raise R2TError("There is nothing to score. Add a task without `eval: false`. To fit alone, use `r2t fit`.")
        if file.solvers and hasattr(file, "solver"):
            raise R2TError("Give `solver` or `solvers`, not both.")
        count = sum(math.prod(map(len, _sweeps(entry).values())) for entry in file.controls + file.conditions)
        if count > MAX_CONDITIONS:
            raise R2TError(f"The sweeps make {count:,} conditions, and the limit is {MAX_CONDITIONS}. Sweep fewer.")
        self.rotations = {mode: self._rotation_for(mode) for mode in self.modes}
        self.conditions = {mode: self._conditions_of(mode) for mode in self.modes}

    def options_for(self, mode: Mode, condition: Condition = UNTREATED) -> RunOptions:
        file = self.file
        options = file.model_dump(include={"backend", "system_instruction", "include_path", "limit"})
        options["seed"] = DEFAULT_SEEDS if file.seed is None else (file.seed,) * len(DEFAULT_SEEDS)
        options |= {each.name: self._flags[each.name] for each in fields(RunOptions) if each.name in self._flags}
        generation = file.gen_kwargs | getattr(file, f"{mode}_gen_kwargs") | options.get("gen_kwargs", {})
        options |= condition.options | {"gen_kwargs": generation | condition.options.get("gen_kwargs", {})}
        return RunOptions(**options | {"model_args": file.model_args | options.get("model_args", {})})

    def tasks_for(self, mode: Mode) -> list[TaskSpec]:
        """A greedy mode has one answer per problem, however many samples the other mode takes."""
        greedy = is_greedy(self.options_for(mode).gen_kwargs)
        return [replace(spec, repeats=1) if greedy else spec for spec in self.tasks]

    def _task(self, entry: TaskEntry) -> TaskSpec:
        if (entry.task == CUSTOM_TASK) != bool(entry.problems):
            raise R2TError(f"Each task needs either `task: NAME` or `problems: FILE`, unlike {entry.task}.")
        repeats = self._flags.get("repeats", entry.repeats or self.file.repeats)
        check_count("--repeats", repeats, 1)
        metadata = {key: value for key, value in entry.metadata.items() if key not in self._flags.get("metadata", {})}
        return TaskSpec(entry.task, entry.problems, repeats, entry.fit, entry.eval, metadata, entry.name)

    def _rotation_for(self, mode: Mode) -> str:
        asked = self.file.rotation
        if isinstance(asked, str):
            return asked if self._serves(asked, mode) else FITTED
        if not self._serves(asked.get(mode, FITTED), mode):
            raise R2TError(f"{asked[mode]} was not fitted for {mode} mode. Fit one with `r2t fit --mode {mode}`.")
        return asked.get(mode, FITTED)

    def _serves(self, rotation: str, mode: Mode) -> bool:
        """A file serves the mode that it was fitted for, or both if it does not say."""
        provenance = None if rotation in (NONE, FITTED) else Rotation.load(rotation).provenance
        if provenance and provenance.mode not in self.modes:
            raise R2TError(f"{rotation} was fitted for {provenance.mode} mode, which is not among the study's `modes`.")
        return not provenance or provenance.mode == mode

    def _conditions_of(self, mode: Mode) -> list[Condition]:
        """The baseline, R2T if the mode has a rotation, and what each entry changes in one of the two."""
        file, has_r2t = self.file, self.rotations[mode] != NONE
        first, *other_solvers = [{"solver": solver} for solver in file.solvers] or [{}]
        common = {"rotation": self.rotations[mode], **(file.model_extra or {}), **first}
        points: list[Point] = [(each, {}, False) for each in [{}, *other_solvers] if has_r2t]
        points += [*_points(file.controls, mode, control=True), *_points(file.conditions, mode, control=False)]

        baseline, r2t = _settled({"rotation": NONE}), _settled(common)
        conditions, seen = [UNTREATED], [baseline]
        for chosen, swept, control in points:
            if not self._serves(str(chosen.get("rotation", NONE)), mode):
                continue
            changes_r2t = has_r2t and chosen.get("rotation") != NONE
            asked = common | chosen if changes_r2t or not has_r2t else chosen
            values, usual = _settled(asked), r2t if changes_r2t else baseline
            if "name" in chosen or values not in seen:
                changes = {key: value for key, value in values.items() if key in asked and value != usual.get(key)}
                condition = _condition(chosen.get("name"), values, swept, changes)
                if any(map(condition.clashes_with, conditions)) or (chosen and condition.name == R2T):
                    raise R2TError(f"The name {condition.name!r} is taken. Give each condition a `name` of its own.")
                conditions.append(replace(condition, control=control or condition.control, is_main=not chosen))
                seen.append(values)
        return conditions


def load_recipe(name: str, flags: Mapping[str, Any] | None = None) -> Recipe:
    """Open a recipe file, or a shipped recipe by its name."""
    path = Path(name).expanduser()
    if not path.is_file() and path.name == name and path.suffix.lower() not in (".yaml", ".yml"):
        files = [*sorted(shipped_folder("rotations").glob("*.yaml")), Path(demo.__file__).with_name("demo.yaml")]
        shipped = {file.stem: file for file in files}
        check_choice("recipe", name.lower(), shipped)
        path = shipped[name.lower()]
    text = read_text(path, SIZE_LIMIT, "recipe").replace("\N{NO-BREAK SPACE}", " ")  # As pasted from a web page.
    try:
        file = RecipeFile.model_validate(yaml.load(text, StrictLoader), context=path.absolute().parent)
        return Recipe(path.stem, file, flags or {})
    except ValidationError as error:
        fault = error.errors()[0]
        given = "" if fault["type"] == "missing" else f", not {reprlib.repr(fault['input'])}"
        wanted = fault["msg"].replace("Input should", "should").replace("valid integer", "whole number")
        raise R2TError(f"In the recipe {path}: `{'.'.join(map(str, fault['loc']))}`: {wanted}{given}.") from error
    except R2TError as error:
        raise R2TError(f"In the recipe {path}: {error}") from error
    except (yaml.YAMLError, RecursionError) as error:
        cure = "Indent with spaces, not tabs." if "\t" in text else "Correct that line."
        raise R2TError(f"The recipe {path} is not valid YAML: {error}. {cure}") from error


def _sweeps(entry: Arguments) -> dict[str, list[object]]:
    return {key: values for key, values in entry.items() if isinstance(values, list) and key not in ("name", "modes")}


def _points(entries: list[Arguments], mode: Mode, *, control: bool) -> Iterator[Point]:
    for entry in (each for each in entries if mode in each["modes"]):
        for values in product(*_sweeps(entry).values()):
            swept = dict(zip(_sweeps(entry), values, strict=True))
            yield entry | swept, swept, control


def _settled(asked: Arguments) -> Arguments:
    """Every value of a condition, checked. What it leaves open is the rotation's own, or the default."""
    for key in TEXT_KEYS:
        if not isinstance(asked.get(key, ""), str):
            raise R2TError(f"`{key}` must be text, and YAML read it as {reprlib.repr(asked[key])}. Put it in quotes.")
    if not isinstance(asked.get("gen_kwargs", {}), dict):
        raise R2TError(f"`gen_kwargs` must be a mapping, as in {{temperature: 0.6}}, not {asked['gen_kwargs']!r}.")
    if asked["rotation"] == NONE and asked.get("drop_outliers"):
        raise R2TError("drop_outliers changes a rotation's vector, so it cannot go with `rotation: none`.")
    method = {key: value for key, value in asked.items() if key in MethodSpec.model_fields}
    if asked["rotation"] == FITTED:
        spec = MethodSpec.parse({"solver": Rotation.solver, "pairs": Rotation.pairs} | method)
        load_function(spec.primer)
    else:
        spec = Method.load(**method).spec
    options = {key: asked[key] for key in OPTION_KEYS if key in asked}
    return spec.model_dump(mode="json", include=set(MethodSpec.treatment_fields())) | options


def _condition(given_name: str | None, values: Arguments, swept: Arguments, changes: Arguments) -> Condition:
    """Without a name of its own, it is called after its `changes`."""
    options = {key: value for key, value in values.items() if key in OPTION_KEYS}
    method = MethodSpec(**{key: value for key, value in values.items() if key not in options}).treatment()
    beyond = {key: value for key, value in values.items() if key in BEYOND_THE_PAPER and value not in (0, None)}
    if given_name:
        shown = swept
        name = folder = f"{given_name} ({_describe(shown)})" if shown else given_name
    elif method.get("primer") == "rotated" and beyond:
        shown = changes | beyond
        name, folder = f"{R2T} ({_describe(shown)})", f"r2t-{_describe(shown)}"
    elif method.get("primer") == "rotated" and changes.keys() <= {"solver"}:
        shown = changes
        name, folder = f"{R2T} ({method['solver']})" if shown else R2T, f"r2t-{method['solver']}"
    else:
        shown = changes
        name = folder = _describe(shown)
    folder = re.sub(r"[^\w.=+-]+", "_", folder)[:MAX_FOLDER_NAME]
    if shown.keys() & {*TEXT_KEYS, *OPTION_KEYS}:  # Two texts may differ only in what a folder's name drops.
        folder += digest(shown)[:6]
    is_control = list(changes) == ["primer"] and changes["primer"] in CONTROLS
    rotation = str(method.pop("rotation", NONE))
    return Condition(name, f"control-{folder}" if is_control else folder, rotation, method, options, is_control)


def _describe(arguments: Arguments) -> str:
    """As in `soft, scale=0.5`."""

    def word(key: str, value: Any) -> str:
        if key == "primer":
            return value.rpartition(":")[2]
        if key == "gen_kwargs":
            return _describe(value)
        if key == "rotation":
            value = Path(value).stem
        elif key in TEXT_KEYS:
            value = repr(value if len(value) <= MAX_TEXT else f"{value[: MAX_TEXT - 7]}...{digest(value)[:4]}")
        return f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}"

    return ", ".join(word(key, value) for key, value in arguments.items())
