"""The user's own problems: what `--metadata` says of them, which columns hold what, and the problem in each row."""

import json
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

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
from r2t_lmeval.scoring.tables import Columns, Row, UnusableRowError, is_blank, missing_columns, read_table

OPTIONS_INSTRUCTION = f"{BOX_INSTRUCTION} Box only the option's letter."

PROBLEM_COLUMNS = ("problem", "question", "prompt", "query")
ANSWER_COLUMNS = ("answer", "final_answer", "answer_key", "expected_answer", "ground_truth", "target")
FALLBACK_COLUMNS = ("solution", "reward_model.ground_truth")  # The answer only where there is no other.
CONTEXT_COLUMNS = ("context", "passage", "body")
OPTIONS_COLUMNS = ("choices", "options")
LETTER_PREFIXES = ("", "option", "choice", "answer", "op")


class CustomSettings(pydantic.BaseModel, frozen=True, coerce_numbers_to_str=True):
    """Each field's description completes the sentence "It must be ..."."""

    problem_column: str | Annotated[list[str], pydantic.Field(min_length=1)] | None = pydantic.Field(
        default=None, description="a column's name, or a list of columns to join"
    )
    answer_column: str | None = pydantic.Field(default=None, description="a column's name")
    choices_column: str | list[str] | Literal[False] | None = pydantic.Field(
        default=None, description="the name of a column of lists, a list of columns with one option each, or false"
    )
    answer_index: golds.AnswerIndex | None = pydantic.Field(default=None, description="0, 1 or value")
    answer_list: golds.AnswerList | None = pydantic.Field(default=None, description="parts or alternatives")
    sheet: str | None = pydantic.Field(default=None, description="a sheet's name")
    config: str | None = pydantic.Field(default=None, description="the name of a config")
    split: str | None = pydantic.Field(default=None, description="the name of a split")
    tolerance: float | None = pydantic.Field(
        default=None, ge=0, lt=1, description="a share from 0 to below 1, such as 0.01"
    )

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, object]) -> "CustomSettings":
        """Other keys are passed over, since lm-eval adds the model's arguments to the metadata."""
        try:
            return cls.model_validate(dict(metadata))
        except pydantic.ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            wanted = cls.model_fields[name].description
            raise R2TError(f"{name} in --metadata must be {wanted}, not {metadata[name]!r}.") from error


@dataclass(frozen=True)
class ChosenColumns:
    problem: Sequence[str]  # Joined by blank lines.
    answer: str
    options: Sequence[str]  # One that lists them, or one for each.


def read_problems(problems: str | Path, settings: CustomSettings) -> ProblemSet:
    """Read a file or `hf://OWNER/NAME`. Where a gold answer is not what the file has, that is kept as `written_key`."""
    if is_hub_name(str(problems)):
        rows, source = sources.hub_table(str(problems), settings.config, settings.split)
    else:
        path = Path(problems).expanduser()
        rows, source = (
            read_table(path, _needed_columns(settings), "problem file", settings.sheet),
            DataSource(str(path)),
        )
    columns = _choose_columns(rows, settings)
    cells = [str(row.cell(columns.answer)).strip() for row in rows]
    of_solutions = 2 * sum(map(golds.reads_as_solution, cells)) > len(rows)
    has_decimal_points = any(re.fullmatch(r"-?\d*\.(?:\d\d?|\d{4,})", cell) for cell in cells)
    entries, faults = [], []
    for number, row in enumerate(rows, start=1):
        try:
            problem = {"id": str(number)} | _problem(row, columns, settings, of_solutions)
        except UnusableRowError as fault:
            faults.append(str(fault))
            continue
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


def _problem(row: Row, columns: ChosenColumns, settings: CustomSettings, of_solutions: bool) -> dict[str, Any]:
    _check_no_image(row)
    # A passage that only some problems have is no fault.
    parts = [name for name in columns.problem if name.lower() in PROBLEM_COLUMNS or not is_blank(row.cell(name))]
    question = "\n\n".join(_question_text(row, name) for name in parts or columns.problem)
    cell = row.cell(columns.answer)
    items = cell if isinstance(cell, list) and cell else [cell]
    written = ", ".join(golds.checked_text(row, item, columns.answer) for item in items)
    options = golds.read_options(row, columns.options) if columns.options else []
    for text in (written, *options):
        golds.check_spreadsheet_cell(row, text, question)
    listed = golds.listed_golds(row, columns.answer, written, settings.answer_list)
    if options:
        answers = [golds.option_named(each, options, settings.answer_index, row.place) for each in listed]
    else:
        answers = [golds.final_gold(each, row, columns.answer, among_solutions=of_solutions) for each in listed]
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
            raise R2TError(f"{row.place}: '{column}' is a chat, but not of one user message. Give the problem as text.")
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
        if row.format == "arrow" and isinstance(first, dict) and first.keys() == {"bytes", "path"}:
            raise UnusableRowError(
                f"{row.place}: '{name}' holds an image or a sound, and r2t_custom gives the model text only. "
                "If the problems do not need it, save them without that column."
            )


def _needed_columns(settings: CustomSettings) -> Columns:
    problem = [[name] for name in _names(settings.problem_column)] or [list(PROBLEM_COLUMNS)]
    return [*problem, _names(settings.answer_column) or [*ANSWER_COLUMNS, *FALLBACK_COLUMNS]]


def _choose_columns(rows: Sequence[Row], settings: CustomSettings) -> ChosenColumns:
    """Where two columns could be meant, the user is asked."""

    def present(names: Sequence[str]) -> list[str]:
        return [name for name in names if any(row.has(name) for row in rows)]

    needed = [*_needed_columns(settings), *([name] for name in _names(settings.choices_column))]
    if absent := [names for names in needed if not present(names)]:
        raise missing_columns([(rows[0].place, list(rows[0].cells))], absent, rows[0].place)
    problem, answer = _names(settings.problem_column), settings.answer_column
    if rows[0].has("problem") and rows[0].has("answer"):
        problem, answer = problem or ["problem"], answer or "answer"
    if not problem:
        problem = [_only_column(rows, PROBLEM_COLUMNS, "problem_column") or present(PROBLEM_COLUMNS)[0]]
        if context := _filled(rows, CONTEXT_COLUMNS):
            raise R2TError(
                f"{rows[0].place}: '{context[0]}' may be part of the problem. Join it with --metadata "
                f"""'{{"problem_column": {json.dumps([context[0], *problem])}}}', or leave it out with """
                f"problem_column={problem[0]}."
            )
    answer = answer or _only_column(rows, ANSWER_COLUMNS, "answer_column")
    answer = answer or present([*FALLBACK_COLUMNS, *ANSWER_COLUMNS])[0]
    return ChosenColumns(problem, answer, _option_columns(rows, answer, settings))


def _names(setting: str | Sequence[str] | bool | None) -> list[str]:
    if isinstance(setting, str):
        return [setting]
    return list(setting) if isinstance(setting, Sequence) else []


def _filled(rows: Sequence[Row], names: Sequence[str]) -> list[str]:
    return [name for name in names if any(not is_blank(row.cell(name)) for row in rows)]


def _only_column(rows: Sequence[Row], names: Sequence[str], setting: str) -> str | None:
    """Return the one of `names` that the table fills. Columns that are copies of each other count as one."""
    filled = _filled(rows, names)
    for row in rows if len(filled) > 1 else ():
        if any(row.cell(name) != row.cell(filled[0]) for name in filled):
            listed = " and ".join(map(repr, filled))
            raise R2TError(f"{row.place}: {listed} could each be meant. Choose with --metadata {setting}=NAME.")
    return filled[0] if filled else None


def _option_columns(rows: Sequence[Row], answer: str, settings: CustomSettings) -> list[str]:
    if settings.choices_column is not None:
        return _names(settings.choices_column)
    if listing := _only_column(rows, OPTIONS_COLUMNS, "choices_column"):
        return [listing]
    lettered = max(map(_lettered_columns, rows), key=len)
    if not lettered or settings.answer_index is not None:
        return lettered
    # Columns a and b may be a problem's numbers, which its answer then does not name.
    naming = sum(_may_name_an_option(str(row.cell(answer)).strip(), row, lettered) for row in rows)
    return lettered if len(lettered) > 3 or 2 * naming >= len(rows) else []


def _lettered_columns(row: Row) -> list[str]:
    """Return the columns A, B and so on, or `option_a`, `option_b` and so on, if there are two or more."""
    for prefix in LETTER_PREFIXES:
        columns = []
        for letter in string.ascii_uppercase:
            if not row.has(prefix + letter):
                break
            columns.append(prefix + letter)
        if len(columns) > 1:
            return columns
    return []


def _may_name_an_option(gold: str, row: Row, columns: Sequence[str]) -> bool:
    number = exact_number(gold[:LONGEST_ANSWER])
    is_position = number is not None and number in range(len(columns) + 1)
    return bool(gold_letter(gold[:LONGEST_ANSWER])) or is_position or gold in (str(row.cell(c)) for c in columns)
