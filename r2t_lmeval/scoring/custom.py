"""The user's own problems: what `--metadata` says of them, which columns hold what, and the problem in each row."""

import json
import re
import string
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

import pydantic

from r2t_lmeval.digest import digest
from r2t_lmeval.errors import R2TError
from r2t_lmeval.problems import is_hub_name, listed_options
from r2t_lmeval.scoring import golds, sources
from r2t_lmeval.scoring.equivalence import LONGEST_ANSWER
from r2t_lmeval.scoring.extraction import BOX_INSTRUCTION
from r2t_lmeval.scoring.grading import Problem, gold_letter
from r2t_lmeval.scoring.notation import exact_number
from r2t_lmeval.scoring.sources import DataSource, Entry, ProblemSet
from r2t_lmeval.scoring.tables import Columns, Row, UnusableRowError, column_name, is_blank, missing_columns, read_table

OPTIONS_INSTRUCTION = f"{BOX_INSTRUCTION} Box only the option's letter."

PROBLEM_COLUMNS = ("problem", "question", "prompt", "query")
ANSWER_COLUMNS = ("answer", "final_answer", "answer_key", "expected_answer", "ground_truth", "target")
FALLBACK_COLUMNS = ("solution", "reward_model.ground_truth")  # The answer only where there is no other.
CONTEXT_COLUMNS = ("context", "passage", "body")
OPTIONS_COLUMNS = ("choices", "options")
LETTER_PREFIXES = ("", "option", "choice", "answer", "op")

_DECIMAL_POINT = re.compile(r"-?\d*\.(?:\d\d?|\d{4,})")  # That of 1.234 may group thousands.
_INTEGER_AS_FLOAT = re.compile(r"-?\d+\.0")
_PICTURE_COLUMN = re.compile("image|img|picture|figure|diagram")
_PICTURE_FILE = re.compile(r"(?i)\.(?:png|jpe?g|gif|webp|svg)\b")


def _as_list(names: object) -> object:
    """Take one name, a list of them, or false for none."""
    if names is False:
        return []
    return names if isinstance(names, list | tuple) else [names]


Names = Annotated[list[str], pydantic.BeforeValidator(_as_list)]


class CustomSettings(pydantic.BaseModel, frozen=True, coerce_numbers_to_str=True):
    """Each field's description completes the sentence "It must be ..."."""

    problem_column: Names = pydantic.Field(default=[], description="a column's name, or a list of columns to join")
    answer_column: str = pydantic.Field(default="", description="a column's name")
    choices_column: Names | None = pydantic.Field(
        default=None, description="the name of a column of lists, a list of columns with one option each, or false"
    )
    answer_index: golds.AnswerIndex | None = pydantic.Field(default=None, description="0, 1 or value")
    answer_list: golds.AnswerList | None = pydantic.Field(default=None, description="parts, ordered or alternatives")
    sheet: str | None = pydantic.Field(default=None, description="a sheet's name")
    config: str | None = pydantic.Field(default=None, description="the name of a config")
    split: str | None = pydantic.Field(default=None, description="the name of a split")
    tolerance: float | None = pydantic.Field(
        default=None, ge=0, lt=1, description="a share from 0 to below 1, such as 0.01"
    )

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, object]) -> CustomSettings:
        """Other keys are passed over, since lm-eval adds the model's arguments to the metadata."""
        try:
            return cls.model_validate({key: value for key, value in metadata.items() if value is not None})
        except pydantic.ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            wanted = cls.model_fields[name].description
            raise R2TError(f"{name} in --metadata must be {wanted}, not {metadata[name]!r}.") from error


def read_problems(problems: str | Path, settings: CustomSettings) -> ProblemSet:
    """Read a file or `hf://OWNER/NAME`. Where a gold answer is not what the file has, that is kept as `written_key`."""
    if is_hub_name(str(problems)):
        rows, source = sources.hub_table(str(problems), settings.config, settings.split)
    else:
        path = Path(problems).expanduser()
        rows = read_table(path, _needed_columns(settings), "problem file", settings.sheet)
        source = DataSource(str(path))
    settings = _with_columns(settings, rows)
    cells = [str(row.cell(settings.answer_column)).strip() for row in rows]
    of_solutions = column_name(settings.answer_column) == "solution"
    of_solutions = of_solutions or 2 * sum(map(golds.reads_as_solution, cells)) > len(rows)
    has_decimal_points = any(map(_DECIMAL_POINT.fullmatch, cells))
    # As pandas saves integers. Taken for rounded, 27.0 would accept 27.04.
    are_integers = len(cells) > sources.FEW_ROWS and all(map(_INTEGER_AS_FLOAT.fullmatch, cells))
    entries, faults = [], []
    for number, row in enumerate(rows, start=1):
        try:
            problem = {"id": str(number)} | _problem(row, settings, of_solutions)
        except UnusableRowError as fault:
            faults.append(str(fault))
            continue
        if are_integers:
            problem["answer"] = problem["answer"].removesuffix(".0")
        if "written_key" not in problem:
            golds.check_comma(row, problem["answer"], has_decimal_points=has_decimal_points)
        entries.append(Entry(row.place, problem, problem.get("options", ())))
    return sources.collect(entries, source, faults=faults)


def benchmark_name(problems: Sequence[Problem]) -> str:
    """Name a set of problems by its content, so that saving it again (which turns 007 into 7) keeps the name."""
    content = sorted((each["problem"], _by_value(each.get("written_key", each["answer"]))) for each in problems)
    return "custom:" + digest(*content)[:12]


def _by_value(answer: str) -> str:
    number = exact_number(answer) if len(answer) <= LONGEST_ANSWER else None
    return answer if number is None else str(number)


def _problem(row: Row, settings: CustomSettings, of_solutions: bool) -> dict[str, Any]:
    _check_no_image(row)
    # A passage that only some problems have is no fault.
    parts = [
        name for name in settings.problem_column if name.lower() in PROBLEM_COLUMNS or not is_blank(row.cell(name))
    ]
    question = "\n\n".join(_question_text(row, name) for name in parts or settings.problem_column)
    written, listed = golds.read_golds(row, settings.answer_column, settings.answer_list)
    options = golds.read_options(row, settings.choices_column) if settings.choices_column else []
    for text in (written, *options):
        golds.check_spreadsheet_cell(row, text, question)
    if options:
        answers = [golds.option_named(each, options, settings.answer_index, row.place) for each in listed]
    else:
        answers = [golds.final_gold(each, row, settings.answer_column, among_solutions=of_solutions) for each in listed]
    text = _with_options(question, options)
    instruction = BOX_INSTRUCTION if text == question else OPTIONS_INSTRUCTION
    problem: dict[str, Any] = {"problem": text, "prompt": f"{text}\n\n{instruction}", "answer": answers[0]}
    if answers[1:]:
        problem["alternatives"] = answers[1:]
    if options:
        problem["options"] = options
    if answers[0] != written and text == question:
        problem["written_key"] = written
    return problem


def _question_text(row: Row, column: str) -> str:
    cell = row.cell(column)
    if isinstance(cell, list) and cell and all(isinstance(message, dict) for message in cell):
        if [message.get("role") for message in cell] != ["user"]:
            raise R2TError(
                f"{row.place}: '{column}' is a chat, but not of one user message. Name the one that holds the problem, "
                f"as in --metadata problem_column={column}.{len(cell) - 1}.content."
            )
        cell = cell[0].get("content")
    return golds.checked_text(row, cell, column)


def _with_options(question: str, options: Sequence[str]) -> str:
    """Return the question and a line for each option, unless it lists them already."""
    labels = map(golds.OPTION_LABEL.format, string.ascii_uppercase)
    listings = (rf"(?<!\w)(?i:{label})\$?{re.escape(text)}" for label, text in zip(labels, options, strict=False))
    if all(re.search(listing, question) for listing in listings):
        return question
    return f"{question}\n\n{listed_options(options)}"


def _check_no_image(row: Row) -> None:
    """A problem that needs its picture would be scored without it."""
    for name, cell in row.cells.items():
        first = cell[0] if isinstance(cell, list) and cell else cell
        is_named = isinstance(first, str) and _PICTURE_COLUMN.search(name) and _PICTURE_FILE.search(first)
        if is_named or (row.format == "arrow" and isinstance(first, dict) and first.keys() == {"bytes", "path"}):
            raise UnusableRowError(
                f"{row.place}: '{name}' holds an image or a sound, and r2t_custom gives the model text only. "
                "If the problems do not need it, save them without that column."
            )


def _needed_columns(settings: CustomSettings) -> Columns:
    problem = [[name] for name in settings.problem_column] or [list(PROBLEM_COLUMNS)]
    return [*problem, [settings.answer_column] if settings.answer_column else [*ANSWER_COLUMNS, *FALLBACK_COLUMNS]]


def _with_columns(settings: CustomSettings, rows: Sequence[Row]) -> CustomSettings:
    """Fill in the columns that the settings leave open. Where two could be meant, the user is asked."""
    header = {name for row in rows for name in row.cells}

    def present(names: Sequence[str]) -> list[str]:
        return [name for name in names if column_name(name) in header or ("." in name and filled([name]))]

    def filled(names: Sequence[str]) -> list[str]:
        return [name for name in names if any(not is_blank(row.cell(name)) for row in rows)]

    def only(names: Sequence[str], setting: str) -> list[str]:
        """Columns that are copies of each other count as one."""
        found = filled(present(names))
        for row in rows if len(found) > 1 else ():
            if any(row.cell(name) != row.cell(found[0]) for name in found):
                listed = " and ".join(map(repr, found))
                raise R2TError(f"{row.place}: {listed} could each be meant. Choose with --metadata {setting}=NAME.")
        return found[:1]

    problem, answer, options = settings.problem_column, settings.answer_column, settings.choices_column
    needed = [*_needed_columns(settings), *([name] for name in options or ())]
    if absent := [names for names in needed if not present(names)]:
        raise missing_columns([(rows[0].place, list(rows[0].cells))], absent, rows[0].place)
    if {"problem", "answer"} <= rows[0].cells.keys():
        problem, answer = problem or ["problem"], answer or "answer"
    if not problem:
        problem = only(PROBLEM_COLUMNS, "problem_column") or present(PROBLEM_COLUMNS)[:1]
        if context := filled(present(CONTEXT_COLUMNS)):
            raise R2TError(
                f"{rows[0].place}: '{context[0]}' may be part of the problem. Join it with --metadata "
                f"""'{{"problem_column": {json.dumps([context[0], *problem])}}}', or leave it out with """
                f"problem_column={problem[0]}."
            )
    answer = answer or (only(ANSWER_COLUMNS, "answer_column") or present([*FALLBACK_COLUMNS, *ANSWER_COLUMNS]))[0]
    if options is None:
        options = only(OPTIONS_COLUMNS, "choices_column") or _lettered_columns(header)
        # Columns a and b may be a problem's numbers, which its answer then does not name.
        is_doubtful = len(options) in (2, 3) and settings.answer_index is None
        if is_doubtful and 2 * sum(_may_name_an_option(row, answer, options) for row in rows) < len(rows):
            options = []
    return settings.model_copy(update={"problem_column": problem, "answer_column": answer, "choices_column": options})


def _lettered_columns(header: set[str]) -> list[str]:
    """Return the columns A, B and so on, or `option_a`, `option_b` and so on, if there are two or more."""
    for prefix in LETTER_PREFIXES:
        columns = list(takewhile(header.__contains__, (prefix + letter for letter in string.ascii_lowercase)))
        if len(columns) > 1:
            return columns
    return []


def _may_name_an_option(row: Row, answer: str, columns: Sequence[str]) -> bool:
    gold = str(row.cell(answer)).strip()[:LONGEST_ANSWER]
    is_position = exact_number(gold) in range(len(columns) + 1)
    return bool(gold_letter(gold)) or is_position or gold in (str(row.cell(column)) for column in columns)
