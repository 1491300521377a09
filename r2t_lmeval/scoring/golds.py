"""Reading the gold answer and the options in a row of the user's problems, and noticing if a file spoilt them."""

import ast
import json
import re
import string
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from r2t_lmeval.errors import R2TError
from r2t_lmeval.scoring.equivalence import LONGEST_ANSWER, same_answer, same_text
from r2t_lmeval.scoring.extraction import ending, final_boxes
from r2t_lmeval.scoring.grading import gold_letter, option_letters
from r2t_lmeval.scoring.notation import exact_number, plain_text
from r2t_lmeval.scoring.tables import Row, UnusableRowError, is_blank

AnswerIndex = Literal[0, 1, "value"]
AnswerList = Literal["parts", "ordered", "alternatives"]

MOST_WORDS = 12
LONGEST_LIST = 100_000
OPTION_LABEL = r"\(?{}[).:]\s*"

_MARKED_ENDING = re.compile(r"(?:^|\s)#### *([^\s#][^\n#]*)\Z")
_QUOTED = "'[^']*'|\"[^\"]*\""
_QUOTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})[,\s]*)+\]")
_PLACEHOLDER = re.compile(r"(?i)|\?+|n/a|nan|null|tbd|todo|not ?found|proof|omitted|see (?:the )?\w+")
_WORD = re.compile(r"(?<![\\{\w])[^\W\d_]{2,}")
_REASONING = re.compile(
    r"(?i)\b(?:so|thus|therefore|hence|since|because|we|is|are|was|has|have|gives?|gets?|equals|makes?|yields?)\b"
)
_FORMULA_WITH_CONDITIONS = re.compile(r"\$[^$]+\$,? (?:where|for|if|with)\b|[^.]*\\begin\{(?:cases|array)\}")

# What \boxed, \frac, \tan, \rho and \neq become in JSON when their backslash is not doubled. Only what is no
# ordinary text after a tab or a line break counts.
_SWALLOWED_BACKSLASH = re.compile(
    r"[\x08\x0c][a-z]"
    r"|\t(?:imes|heta|riangle|ext[a-z]*\{|frac|binom|ilde|herefore|anh\b)|(?<![\w\t\n])\t(?:an|o|au)(?![a-z])"
    r"|\r(?:ight|ho|angle|floor|ceil|brace|[vV]ert|m\b)"
    r"|\n(?:abla\b|otin\b|eq(?![a-zA-Z_.]| ?\d*[=:(]))"
)
# As spreadsheets abbreviate them in English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTH = (
    "(?i:jan|janv|ene|gen|feb|fév|févr|fev|mar|mär|mrz|mars|mrt|apr|avr|abr|may|mai|mag|mei|jun|juin|giu|jul|juil|lug"
    r"|aug|août|ago|sep|sept|set|oct|okt|ott|out|nov|dec|dez|déc|dic)\.?"
)
_DAY_AND_MONTH = re.compile(
    rf"(?:\d\d?(?:[-/]|\. ?)|0\d ){_MONTH}(?:[-/ ]\d\d(?:\d\d)?)?|{_MONTH}(?:-\d\d?| 0\d)|\d\d?月\d\d?日"
)
_WHOLE_DATE = re.compile(
    r"(?:\d\d?([/.])\d\d?\1(?:20)?\d\d|\d\d?-\d\d?-20\d\d|20\d\d([-/.])\d\d?\2\d\d?)(?:[ T]0?0:00(?::00)?)?"
)
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d\d")
_NUMBER_WITH_COMMA = re.compile(r"[-+]?[\d.\s]*\d,\d+\s?%?")


def checked_text(row: Row, value: object, column: str) -> str:
    """Return a value of the row as text, unless JSON has read one of its LaTeX commands as a control character."""
    if row.format == "json" and isinstance(value, str) and (swallowed := _SWALLOWED_BACKSLASH.search(value)):
        raise UnusableRowError(
            f"{row.place}: '{column}' has a control character in {json.dumps(swallowed[0])}, since the backslash "
            "of a LaTeX command was read as an escape. Double the \\."
        )
    return row.as_text(value, column)


def check_spreadsheet_cell(row: Row, text: str, question: str) -> None:
    """Refuse a gold answer or an option that a spreadsheet has probably rewritten."""
    if row.format not in ("csv", "xlsx"):
        return
    is_date = _WHOLE_DATE.fullmatch(text) and not re.search(r"(?i)\bdates?\b|^when\b|\b(?:what|which) day\b", question)
    is_rounded = _ROUNDED.fullmatch(text)
    if is_date or is_rounded or _DAY_AND_MONTH.fullmatch(text):
        damage = "a long number that was rounded" if is_rounded else "a fraction turned into a date"
        raise R2TError(
            f"{row.place}: the answer {text!r} looks like {damage}. Format the column as text and type it again, "
            f"or write it as ${text}$ to keep it."
        )


def check_comma(row: Row, gold: str, *, has_decimal_points: bool) -> None:
    """Refuse a gold answer such as 2,5, unless the file's other answers show that its decimals have points."""
    if row.format not in ("csv", "xlsx") or not _NUMBER_WITH_COMMA.fullmatch(gold):
        return
    if row.delimiter in (",", None) and (has_decimal_points or exact_number(gold) is not None):
        return
    raise R2TError(
        f"{row.place}: the comma in the answer {gold!r} is ambiguous. "
        "Write a decimal as 2.5, a thousand as 1000, and a list as '2, 5'."
    )


def read_golds(row: Row, column: str, meaning: AnswerList | None) -> tuple[str, list[str]]:
    """Return a cell as text, and the right answers in it: one, unless it lists alternatives."""
    cell = row.cell(column)
    items = [checked_text(row, item, column) for item in (cell if isinstance(cell, list) and cell else [cell])]
    written = ", ".join(items)
    if _QUOTED_LIST.fullmatch(written):  # A list that was saved as text.
        items = [item[1:-1].replace("\\\\", "\\") for item in re.findall(_QUOTED, written)]
    if len(items) == 1 or meaning == "alternatives":
        return written, items
    if meaning is None:
        raise R2TError(
            f"{row.place}: '{column}' lists {len(items)} answers. Say what that means with --metadata "
            "answer_list=parts (all are needed, in any order), answer_list=ordered (all, in this order) or "
            "answer_list=alternatives (any one is right)."
        )
    parts = ", ".join(items)
    return written, [f"[{parts}]", f"({parts})"] if meaning == "ordered" else [parts]


def final_gold(text: str, row: Row, column: str, *, among_solutions: bool) -> str:
    """Return the marked ending of a worked solution, or the text itself. Prose counts, except `among_solutions`."""
    gold = text
    if marked := _MARKED_ENDING.search(text):
        gold = marked[1].strip()
    elif "box" in text:
        gold = ", ".join(dict.fromkeys(box.text.strip() for box in final_boxes(ending(text)))) or text
    if len(gold) > LONGEST_ANSWER:
        fault = f"is over {LONGEST_ANSWER} characters"
    elif gold == text and _PLACEHOLDER.fullmatch(plain_text(gold)):
        fault = "is a placeholder"
    elif gold == text and _has_open_brace(gold):
        fault = "has a brace that is not closed"
    elif gold == text and among_solutions and reads_as_solution(gold):
        fault = "reads as a worked solution"
    else:
        return gold_letter(gold) or gold
    raise UnusableRowError(
        f"{row.place}: the answer {fault}, so it cannot be a final answer ('{column}' is {gold[:60]!r}). Give only "
        "the final answer, end a solution with '#### ANSWER' or \\boxed{ANSWER}, or name another column with "
        "--metadata answer_column=NAME."
    )


def _has_open_brace(text: str) -> bool:
    unescaped = text.replace("\\{", "").replace("\\}", "")
    return unescaped.count("{") != unescaped.count("}") and bool(re.search(r"\\[a-zA-Z]+\{", text))


def reads_as_solution(cell: str) -> bool:
    """A guess, which is fit to judge a whole column, but not one row."""
    if len(cell) > LONGEST_ANSWER or re.search(r"\\boxed|####|<<.*=.*>>", cell):
        return True
    text = plain_text(cell)
    words = len(_WORD.findall(text))
    is_sentence = words >= 2 and (_REASONING.search(text) or cell.endswith(".")) and re.search(r"\d", text)
    is_prose = words > MOST_WORDS or is_sentence or (words > 3 and "\n" in cell)
    return bool(is_prose) and not _FORMULA_WITH_CONDITIONS.match(cell)


def read_options(row: Row, columns: Sequence[str]) -> list[str]:
    """Return the options in one column that lists them, or in one column each. A row may have none."""
    values = _listed_values(row, columns[0]) if len(columns) == 1 else [row.cell(column) for column in columns]
    while values and is_blank(values[-1]):
        values.pop()
    if len(values) == 1 or len(values) > len(string.ascii_uppercase):
        raise UnusableRowError(f"{row.place}: there are {len(values)} options. Give 2 to 26, or none.")
    letters = option_letters(len(values))
    escaped = replace(row, format="json") if len(columns) == 1 else row  # In CSV too, a list is quoted text.
    options = [checked_text(escaped, value, f"option {letter}") for letter, value in zip(letters, values, strict=True)]
    unlabelled = [
        re.sub(f"(?i)^{OPTION_LABEL.format(letter)}(?=\\S)", "", text)
        for letter, text in zip(letters, options, strict=True)
    ]
    return unlabelled if all(short != full for short, full in zip(unlabelled, options, strict=True)) else options


def option_named(gold: str, options: Sequence[str], index: AnswerIndex | None, place: str) -> str:
    """Return the letter of the option that an answer names by its letter, its text or, given `index`, a number."""
    letters = option_letters(len(options))
    if len(gold) > LONGEST_ANSWER:
        raise UnusableRowError(f"{place}: the answer is over {LONGEST_ANSWER} characters. Give the option's letter.")
    number = exact_number(gold)
    if number is not None and index is None:
        raise R2TError(
            f"{place}: the answer {gold} is ambiguous beside a list of options. Say what it is with --metadata "
            "answer_index=0 (A is 0), answer_index=1 (A is 1) or answer_index=value (it is the option itself). "
            "If these are not options, add choices_column=false."
        )
    if number is not None and isinstance(index, int):
        if number - index not in range(len(options)):
            raise R2TError(
                f"{place}: the answer {gold} is no position among {len(options)} options that count from {index}."
            )
        return letters[int(number) - index]
    if letter := _letter_of(gold, options, place):
        return letter
    for same in (str.__eq__, same_text, same_answer):
        matches = [letter for letter, option in zip(letters, options, strict=True) if same(option, gold)]
        if len(matches) == 1:
            return matches[0]
    raise UnusableRowError(
        f"{place}: the answer {gold!r} matches no single option. Give a letter from A to {letters[-1]}."
    )


def _letter_of(gold: str, options: Sequence[str], place: str) -> str | None:
    """Return the label with which an answer starts, having checked any text after it against that option."""
    found = re.fullmatch(r"(?s)\(?([a-zA-Z])(?:[).:]\s*(.*))?", gold)
    is_an_options_text = gold in options and not re.fullmatch("[A-Z]", gold)
    letter = found[1].upper() if found else gold_letter(gold)
    letters = option_letters(len(options))
    if not letter or letter not in letters or is_an_options_text:
        return None
    option = options[letters.index(letter)]
    if found and found[2] and not same_answer(option, found[2]):
        raise UnusableRowError(
            f"{place}: the answer is {gold!r}, but option {letter} is {option!r}. Correct one of them."
        )
    return letter


def _listed_values(row: Row, column: str) -> list[object]:
    cell = row.cell(column)
    if is_blank(cell):
        return []
    if isinstance(cell, str) and len(cell) < LONGEST_LIST:  # A list that was saved to CSV.
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cell = ast.literal_eval(cell.strip())
    if isinstance(cell, dict):
        by_letter = {str(label).upper(): text for label, text in cell.items()}
        if "".join(sorted(by_letter)) == option_letters(len(by_letter)):
            return [by_letter[letter] for letter in sorted(by_letter)]
        labels = "".join(map(str, cell.get("label") or [])).upper()
        if string.ascii_uppercase.startswith(labels) or "123456789".startswith(labels):
            cell = cell.get("text")
    if not isinstance(cell, list):
        raise R2TError(
            f"""{row.place}: '{column}' is not a list of options. Write it as ["4", "6"], use columns A, B and so """
            "on, or add --metadata choices_column=false to leave it out."
        )
    return list(cell)
