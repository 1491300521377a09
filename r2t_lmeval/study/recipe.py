"""A recipe: the YAML file that describes a study."""

import reprlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from r2t_lmeval import demo
from r2t_lmeval.engines.settings import is_greedy
from r2t_lmeval.errors import R2TError, check_choice, check_count
from r2t_lmeval.files import MEGABYTE, read_text, shipped_folder
from r2t_lmeval.method.spec import CONTROLS, MODES, USER_FUNCTION, MethodSpec, Mode
from r2t_lmeval.problems import is_hub_name
from r2t_lmeval.study.conditions import Condition, expand_conditions
from r2t_lmeval.study.options import CUSTOM_TASK, DEFAULT_SEEDS, PROBLEMS_PER_TASK, RunOptions, TaskSpec
from r2t_lmeval.study.strict_yaml import Kind, checked_mapping, parse_yaml

SIZE_LIMIT = MEGABYTE
DEMO = Path(demo.__file__).with_name("demo.yaml")
# Method arguments that a recipe may set for all its primed conditions. MethodSpec checks their values.
METHOD_KEYS = [name for name in MethodSpec.treatment_fields() if name not in ("rotation", "primer")]
KEYS: dict[str, Kind] = {
    **dict.fromkeys(("model", "reasoning_model", "backend", "note", "include_path", "system_instruction"), str),
    **dict.fromkeys(("model_args", "gen_kwargs", "base_gen_kwargs", "reasoning_gen_kwargs", "paper"), dict),
    **dict.fromkeys(("tasks", "solvers", "controls", "conditions"), list),
    **dict.fromkeys(("repeats", "seed", "problems_per_task"), int),
    **dict.fromkeys(METHOD_KEYS, object),
    "limit": int | float,
    "modes": str | list,
    "rotation": str | dict,
    "run_derailed": bool,
}
TASK_KEYS: dict[str, Kind] = {
    **dict.fromkeys(("task", "problems", "name"), str),
    **dict.fromkeys(("fit", "eval"), bool),
    "repeats": int,
    "metadata": dict,
}
CONDITION_KEYS: dict[str, Kind] = {"name": str, **dict.fromkeys(MethodSpec.treatment_fields(), object)}
PAPER_COLUMNS = ("base", "base_r2t", "reasoning", "reasoning_r2t")


@dataclass(frozen=True)
class Recipe:
    name: str
    models: dict[Mode, str]
    modes: list[Mode]
    tasks: list[TaskSpec]
    options: RunOptions
    gen_kwargs: dict[Mode, dict[str, object]]
    conditions: list[Condition]  # The baseline and R2T come first.
    rotation: str | dict[Mode, str] | None = None  # To use in place of a fit.
    run_derailed: bool = False
    problems_per_task: int = PROBLEMS_PER_TASK
    note: str = ""
    paper: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)

    def options_for(self, mode: Mode) -> RunOptions:
        return replace(self.options, gen_kwargs=self.gen_kwargs[mode] | self.options.gen_kwargs)

    def spec_for(self, mode: Mode, spec: TaskSpec) -> TaskSpec:
        """A greedy mode has one answer per problem, however many samples the other mode takes."""
        return replace(spec, repeats=1) if is_greedy(self.options_for(mode).gen_kwargs) else spec

    def overridden(
        self, flags: dict[str, Any], model: str | None, reasoning_model: str | None, repeats: int | None
    ) -> "Recipe":
        """Apply the command line, which wins over the file."""
        model_args = self.options.model_args | flags.get("model_args", {})
        options = replace(self.options, **flags | {"model_args": model_args})
        base = model or self.models["base"]
        reasoning = reasoning_model or model or self.models["reasoning"]
        models: dict[Mode, str] = {"base": base, "reasoning": reasoning}
        if repeats is not None:
            check_count("--repeats", repeats, 1)
        tasks = []
        for spec in self.tasks:
            kept = {name: value for name, value in spec.own_metadata.items() if name not in options.metadata}
            tasks.append(replace(spec, repeats=repeats or spec.repeats, own_metadata=kept))
        paper = self.paper if models == self.models else {}  # Its figures are those of its own models.
        return replace(self, options=options, models=models, tasks=tasks, paper=paper)


def load_recipe(name: str) -> Recipe:
    """Open a recipe file, or a shipped recipe by its name."""
    path = Path(name).expanduser()
    if not path.is_file() and path.name == name and path.suffix.lower() not in (".yaml", ".yml"):
        shipped = {recipe.stem: recipe for recipe in [*sorted(shipped_folder("rotations").glob("*.yaml")), DEMO]}
        check_choice("recipe", name.lower(), shipped)
        path = shipped[name.lower()]
    text = read_text(path, SIZE_LIMIT, "recipe")
    try:
        return _parse(parse_yaml(text), path.absolute())
    except R2TError as error:
        raise R2TError(f"In the recipe {path}: {error}") from error


def _parse(document: object, path: Path) -> Recipe:
    fields, folder = checked_mapping(document, KEYS, "key"), path.parent
    if not fields.get("model") or not fields.get("tasks"):
        raise R2TError("`model` and `tasks` are required.")
    for name in ("repeats", "problems_per_task"):
        check_count(name, fields.get(name, 1), 1)
    check_count("seed", fields.get("seed", 0), 0, 2**32 - 1)
    tasks = [_parse_task(entry, fields.get("repeats", 1), folder) for entry in fields["tasks"]]
    if not any(spec.evaluate for spec in tasks):
        raise R2TError("Every task has `eval: false`, so there is nothing to score. To fit alone, use `r2t fit`.")

    options = RunOptions(
        backend=fields.get("backend", "hf"),
        model_args=fields.get("model_args", {}),
        system_instruction=fields.get("system_instruction"),
        include_path=_nearby(fields["include_path"], folder) if "include_path" in fields else None,
        limit=fields.get("limit"),
        seed=(fields["seed"],) * len(DEFAULT_SEEDS) if "seed" in fields else DEFAULT_SEEDS,
    )
    base, reasoning = fields["model"], fields.get("reasoning_model", fields["model"])
    return Recipe(
        name=path.stem,
        models={"base": _nearby(base, folder), "reasoning": _nearby(reasoning, folder)},
        modes=_parse_modes(fields.get("modes", list(MODES))),
        tasks=tasks,
        options=options,
        gen_kwargs={mode: fields.get("gen_kwargs", {}) | fields.get(f"{mode}_gen_kwargs", {}) for mode in MODES},
        conditions=_parse_conditions(fields, folder),
        rotation=_parse_rotation(fields.get("rotation"), folder),
        paper={task: _parse_paper_row(row) for task, row in fields.get("paper", {}).items()},
        **{name: fields[name] for name in ("run_derailed", "problems_per_task", "note") if name in fields},
    )


def _parse_task(entry: object, repeats: int, folder: Path) -> TaskSpec:
    fields = checked_mapping({"task": entry} if isinstance(entry, str) else entry, TASK_KEYS, "task key")
    name = fields.get("task", CUSTOM_TASK)
    if (name == CUSTOM_TASK) != ("problems" in fields):
        raise R2TError(f"The task {reprlib.repr(entry)} needs either `task: NAME` or `problems: FILE`.")
    check_count("repeats", fields.get("repeats", repeats), 1)
    return TaskSpec(
        task=name,
        problems=_located(fields["problems"], folder) if "problems" in fields else None,
        repeats=fields.get("repeats", repeats),
        fit=fields.get("fit", True),
        evaluate=fields.get("eval", True),
        own_metadata=fields.get("metadata", {}),
        name=fields.get("name"),
    )


def _parse_modes(typed: str | list[object]) -> list[Mode]:
    modes = [str(mode).lower() for mode in ([typed] if isinstance(typed, str) else typed)]
    if not modes:
        raise R2TError("`modes` is empty. List base, reasoning or both.")
    for mode in modes:
        check_choice("mode", mode, MODES)
    return [mode for mode in MODES if mode in modes]


def _parse_rotation(typed: str | dict[str, object] | None, folder: Path) -> str | dict[Mode, str] | None:
    if isinstance(typed, dict):
        files = checked_mapping(typed, dict.fromkeys(MODES, str), "mode")
        return {mode: _located(files[mode], folder) for mode in MODES if mode in files}
    return _located(typed, folder) if typed else None


def _parse_conditions(fields: dict[str, Any], folder: Path) -> list[Condition]:
    if "solver" in fields and "solvers" in fields:
        raise R2TError("Give `solver` or `solvers`, not both.")
    for control in fields.get("controls", []):
        check_choice("control", control, (*CONTROLS, "soft"))
    main_solver, *other_solvers = fields.get("solvers") or [fields.get("solver", "nearest")]
    common = {name: fields[name] for name in METHOD_KEYS if name in fields} | {"solver": main_solver}
    entries = [{"solver": solver} for solver in other_solvers]
    entries += [{"primer": control} for control in fields.get("controls", [])]
    for entry in fields.get("conditions", []):
        arguments = checked_mapping(entry, CONDITION_KEYS, "key of a condition")
        entries.append({name: _with_files_located(name, value, folder) for name, value in arguments.items()})
    return expand_conditions(common, entries)


def _with_files_located(name: str, value: object, folder: Path) -> object:
    if isinstance(value, list):
        return [_with_files_located(name, each, folder) for each in value]
    if name == "rotation":
        return _located(str(value), folder)
    if name == "primer" and (function := USER_FUNCTION.fullmatch(str(value))):
        return f"{_located(function['file'], folder)}:{function['name']}"
    return value


def _parse_paper_row(row: object) -> dict[str, dict[str, float]]:
    columns = checked_mapping(row, dict.fromkeys(PAPER_COLUMNS, dict), "column of `paper`")
    figures = dict.fromkeys(("acc", "tokens"), int | float)
    return {name: checked_mapping(cell, figures, "figure of `paper`") for name, cell in columns.items()}


def _located(file: str, folder: Path) -> str:
    """A file's path from the recipe's `folder`, unless it is on the Hub."""
    return file if is_hub_name(file) else str((folder / Path(file).expanduser()).resolve())


def _nearby(name: str, folder: Path) -> str:
    """The path of what `name` names beside the recipe, if anything is there."""
    path = _located(name, folder)
    return path if Path(path).exists() else name
