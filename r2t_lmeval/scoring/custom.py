"""The user's own problems: a file or a Hub data set with a column of problems and a column of keys."""

import re
from collections.abc import Sequence
from pathlib import Path

from r2t_lmeval.digest import digest
from r2t_lmeval.errors import R2TError
from r2t_lmeval.problems import is_hub_name
from r2t_lmeval.scoring import damage, keys, options, sources
from r2t_lmeval.scoring.choices import key_letter
from r2t_lmeval.scoring.columns import ChosenColumns, choose_columns, needed_columns
from r2t_lmeval.scoring.custom_settings import CustomSettings
from r2t_lmeval.scoring.equivalence import LONGEST_ANSWER
from r2t_lmeval.scoring.extraction import BOX_INSTRUCTION
from r2t_lmeval.scoring.grader import Problem
from r2t_lmeval.scoring.notation import exact_number
from r2t_lmeval.scoring.problem_set import DataSource, Entry, ProblemSet, without_repeats
from r2t_lmeval.scoring.questions import question_grader
from r2t_lmeval.scoring.rows import Row
from r2t_lmeval.scoring.tables import read_table

OPTIONS_INSTRUCTION = f"{BOX_INSTRUCTION} Box only the option's letter."

grade = question_grader()


def read_problems(problems: str | Path, settings: CustomSettings | None = None) -> ProblemSet:
    """Read a file or `hf://OWNER/NAME`. Where a key is not what the file has, that is kept as `written_key`."""
    settings = settings or CustomSettings()
    if is_hub_name(str(problems)):
        rows, source = sources.hub_table(str(problems), settings.config, settings.split)
    else:
        path = Path(problems).expanduser()
        rows = read_table(path, needed_columns(settings), "problem file", settings.sheet)
        source = DataSource(str(path))
    columns = choose_columns(rows, settings)
    entries = [_entry(row, number, columns, settings) for number, row in enumerate(rows, start=1)]
    has_decimal_points = any(re.fullmatch(r"-?\d*\.(?:\d\d?|\d{4,})", entry.problem["answer"]) for entry in entries)
    for row, entry in zip(rows, entries, strict=True):
        if "written_key" not in entry.problem:
            damage.check_comma(row, entry.problem["answer"], has_decimal_points=has_decimal_points)
    return without_repeats(entries, source)


def benchmark_name(problems: Sequence[Problem]) -> str:
    """Name a set of problems by its content, so that saving it again (which turns 007 into 7) keeps the name."""
    content = sorted((each["problem"], _by_value(each.get("written_key", each["answer"]))) for each in problems)
    return "custom:" + digest(*content)[:12]


def _by_value(answer: str) -> str:
    number = exact_number(answer) if len(answer) <= LONGEST_ANSWER else None
    return answer if number is None else str(number)


def _entry(row: Row, number: int, columns: ChosenColumns, settings: CustomSettings) -> Entry:
    question = "\n\n".join(_question_text(row, column) for column in columns.problem)
    written = keys.written_key(row, columns.answer)
    choices = options.read_options(row, columns.options) if columns.options else []
    text = options.with_options(question, choices) if choices else question
    for cell in (written, *choices):
        damage.check_spreadsheet_cell(row, cell, question)
    if choices:
        key = options.option_named(written, choices, settings.answer_index, row.place)
    else:
        key = keys.final_key(written, row, columns.answer)
        key = key_letter(key) or key
    instruction = BOX_INSTRUCTION if text == question else OPTIONS_INSTRUCTION
    problem: dict[str, object] = {
        "id": str(number),
        "problem": text,
        "prompt": f"{text}\n\n{instruction}",
        "answer": key,
    }
    if choices:
        problem["options"] = choices
    if key != written and text == question:
        problem["written_key"] = written
    return Entry(row.place, problem, question, choices)


def _question_text(row: Row, column: str) -> str:
    if not row.has(column):
        return row.text(column)
    cell = row.cell(column)
    if isinstance(cell, list) and all(isinstance(message, dict) for message in cell):
        if [message.get("role") for message in cell] != ["user"]:
            raise R2TError(f"{row.place}: '{column}' is a chat, but not of one user message. Give the problem as text.")
        cell = cell[0].get("content")
    return damage.checked_text(row, cell, column)
