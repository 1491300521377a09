"""Grading a response, in two steps: read the letter or the value that it ends on, then compare it with the gold."""

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from r2t_lmeval.scoring import extraction
from r2t_lmeval.scoring.equivalence import LONGEST_ANSWER, members, same_answer, same_text
from r2t_lmeval.scoring.extraction import SENTENCE_END, Statement, ending, final_boxes, last_line, stated_answers
from r2t_lmeval.scoring.notation import plain_text
from r2t_lmeval.scoring.units import is_number, read_quantity

Problem = Mapping[str, Any]

# No other statement replaces a box, except that "Answer:" replaces a letter, since GPQA's prompt asks for it.
_FINAL_LABEL = r"final\W*(?:the )?answer\W*(?:is\W*)?"
_LETTER_LABEL = rf"{_FINAL_LABEL}|answer\**:\W*"
_NUMBERED_STEPS = re.compile(r"(?s)\**1[.)] +\S.*?\n\**2[.)] ")
_CLAUSE_END = re.compile(rf"{SENTENCE_END.pattern}|,? \(?(?:because|since|which)\b|, as | \((?=[a-zA-Z]{{2,}}[ :])")
_SENTENCE = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{2,}[ :,]|[^\x00-\u2dff]")
_WORDS = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{3,}")

_LEADING_LETTER = re.compile(
    r"""(?i:(?:option|choice|letter)\ )?[*'"]*+
    (?:[(\[]?(?P<alone>[a-zA-Z])[)\]*'"}.\ ]*+$
    |[(\[](?P<bracketed>[A-Z])[)\]](?!-\w)                     # Not the (E) of (E)-butene.
    |(?P<marked>[A-Z])(?=[)*":,;]|'\}|\.(?!\w)|\ \(|\ [-\u2014]\ [a-zA-Z]{2}))""",
    re.VERBOSE,
)
# In a sentence a capital may be followed by words, but "A" and "I" are words themselves.
_LETTER_IN_SENTENCE = re.compile(
    r"(?i:option|choice) ([A-Z])\b(?!-)|([B-HJ-Z]) [a-z]|([AI]) (?:because|since|as|which|and|or|is)\b"
    r"|([A-Z])(?= \d| ?[^\w\s+=^'/\\-])"
)
_SECOND_LETTER = re.compile(
    r"[ )\]*]*+(?:,? ?\(?(?:or|and) (?:maybe |perhaps |possibly )?|[,/&] ?)"
    r"(?i:option )?[(*]*([A-Z])(?:[).,*]| or | and |$)"
)
# A letter that its font or a space sets apart is a label, whatever follows it.
_LETTER_SET_APART = re.compile(
    r"^\s*(?:\\(?:text|math)(?:bf|tt|sf|rm)?\{\s*([A-Z])\s*\}|([A-Z])(?=\\|~))(?:\\[ ,;]|\\q?quad|~| )+(?=\d|\\text)"
)
_GOLD = re.compile(r"(?:(?i:option|choice) )?(?:(?P<alone>[A-Z])|\(?(?P<label>[a-jA-Z])\))")
_GOLD_WITH_OPTION = re.compile(r"(?:\(?([A-Ja-j])\)[.:]? +|([A-J])[.:] +(?=[-\d\\]))(?![-+*/^=] )(?P<option>.+)")
_FURTHER_LABEL = re.compile(r"(?<![\w\\])\(?[A-Ja-j]\)")
_LOWER_CASE_LABELS = "abcde"  # Further on, n or r is a variable, and not the option N or R.
_BARE_LETTER = re.compile(r"[*($]{0,4}[a-zA-Z][*)$.]{0,5}")
_LISTED_OPTION = re.compile(r"^[-*( ]*+[A-Z][).:]", re.MULTILINE)
_OPTION_MENTION = re.compile(
    r"\b(?i:options?|choices?) [*(]*+([A-Z])\b(?!-)|(?:\*\*|(?<!\w)\()([A-Z])(?:\*\*|\)(?!-))"
    r"|\b([A-Z]) is (?:the )?(?:correct|best)\b"
)
_VERDICT = re.compile(r"(?i)\b(?:therefore|thus|hence|so|correct|best|closest|matches|corresponds)\b")
_REJECTION = re.compile(r"(?i)\b(?:not|incorrect|wrong|false|eliminated?|ruled? out|cannot|neither|any of)\b|n't")


@dataclass(frozen=True)
class Grader:
    tolerance: float | None = None  # Relative, for numbers.
    letters: str = ""  # If given, only one of these letters is an answer.
    anywhere: bool = False  # With no box or statement, take the last number, even from before the last sentence.

    def __call__(self, problem: Problem, response: str) -> bool:
        return self.accepts(problem, self.extract(problem, response))

    def extract(self, problem: Problem, response: str) -> str:
        """Return the answer that a response without its trace gives, or "". The gold says only what kind to seek."""
        response, gold = ending(response), problem["answer"]
        if self.letters:
            return chosen_letter(response, self.letters) or ""
        if problem.get("options"):
            return _chosen_option(response, problem["options"])
        if gold_letter(gold):
            return chosen_letter(response, string.ascii_uppercase) or _boxed_text(response)
        if boxes := final_boxes(response):
            return _final_answer_after(gold, response, boxes[-1]) or _boxed_value(gold, response, boxes)
        question = problem.get("problem", "")
        if stated := _stated_value(gold, response, question):
            return stated
        response = extraction.without_closing_check(response)
        if self.anywhere:
            return extraction.closing_value(response, question, numeric=True)
        return _value_in(gold, _last_sentence(response), question, stated=False)

    def accepts(self, problem: Problem, answer: str) -> bool:
        """Tell whether an extracted answer is the problem's `answer`, or one of its `alternatives`."""
        golds = [problem["answer"], *problem.get("alternatives", ())]
        if self.letters or problem.get("options"):
            return answer in golds
        return any(same_answer(gold_letter(gold) or gold, answer, self.tolerance) for gold in golds)


def option_letters(count: int) -> str:
    return string.ascii_uppercase[:count]


def gold_letter(gold: str) -> str | None:
    """Return C for the golds `C`, `C)`, `\\text{(C)}` and `C) 7`, and None for a gold that is no option's letter."""
    text = plain_text(gold)
    if found := _GOLD.fullmatch(text):
        return (found["alone"] or found["label"]).upper()
    found = _GOLD_WITH_OPTION.fullmatch(text)
    return (found[1] or found[2]).upper() if found and not _FURTHER_LABEL.search(found["option"]) else None


def chosen_letter(response: str, letters: str) -> str | None:
    """Return the option that the response states last, else the one that its closing line concludes on."""
    if stated := _last_stated_letter(response, letters):
        return stated.text or None
    conclusion = last_line(response).text[-LONGEST_ANSWER:]
    mentioned = {"".join(groups) for groups in _OPTION_MENTION.findall(conclusion)}.intersection(letters)
    if len(mentioned) == 1 and _VERDICT.search(conclusion) and not _REJECTION.search(conclusion):
        return mentioned.pop()
    return None


def _last_stated_letter(response: str, letters: str) -> Statement | None:
    """Return the last letter given in a box, after "Answer:" or as the closing line. It is empty if hedged."""
    phrases, boxes = stated_answers(response), final_boxes(response)
    if boxes and _leading_letter(boxes[-1].text, letters, False) is not None:
        phrases = [phrase for phrase in phrases if _introduces(_LETTER_LABEL, response, phrase)]
    statements = boxes[-1:] + phrases
    closing = last_line(response)
    if _BARE_LETTER.fullmatch(closing.text) or not (statements or _discusses_options(response, closing)):
        statements.append(closing)
    for statement in sorted(statements, reverse=True):
        parts = boxes if statement in boxes else [statement]
        found = {_leading_letter(part.text, letters, part in phrases) for part in parts} - {None}
        if found:
            return Statement(statement.start, (found.pop() or "") if len(found) == 1 else "")
    return None


def _introduces(label: str, response: str, statement: Statement) -> bool:
    return bool(re.search(f"(?i)(?:{label})$", response[max(0, statement.start - 40) : statement.start]))


def _discusses_options(response: str, closing: Statement) -> bool:
    """Tell whether a closing "D) ..." only ends a list of the options, or rejects one."""
    lines_before = response[: closing.start][-LONGEST_ANSWER:]
    return bool(_LISTED_OPTION.search(lines_before) or _REJECTION.search(closing.text))


def _leading_letter(statement: str, letters: str, in_sentence: bool) -> str | None:
    text = plain_text(_LETTER_SET_APART.sub(r"(\1\2) ", statement[:LONGEST_ANSWER]))
    found = _LEADING_LETTER.match(text) or (_LETTER_IN_SENTENCE.match(text) if in_sentence else None)
    if not found or not found.lastindex or found[found.lastindex].upper() not in letters:
        return None
    if found[found.lastindex] not in letters + _LOWER_CASE_LABELS and text.isalpha():
        return None
    second = _SECOND_LETTER.match(text, found.end(found.lastindex))
    return "" if second and second[1] in letters else found[found.lastindex].upper()


def _chosen_option(response: str, options: Sequence[str]) -> str:
    """Return the letter of the last answer given, else what is boxed.

    A letter is always a label, even where options are letters too.
    """
    letters = option_letters(len(options))
    stated, boxes = _last_stated_letter(response, letters), final_boxes(response)
    if stated and stated.text and (not boxes or stated.start >= boxes[-1].start):
        return stated.text
    boxed, phrases = _boxed_text(response), stated_answers(response)
    value = boxed or (_CLAUSE_END.split(phrases[0].text)[0] if phrases else _last_sentence(response))
    if len(value) <= LONGEST_ANSWER:
        # Spelling first: the orderings 5-4-3 and 5-3-4 are equal as arithmetic.
        for same in (same_text, _is_option_in_full):
            matches = [letter for letter, option in zip(letters, options, strict=True) if same(option, value)]
            if len(matches) == 1:
                return matches[0]
    return chosen_letter(response, letters) or boxed


def _is_option_in_full(option: str, value: str) -> bool:
    """A value stands for an option only with the option's unit, as in the verdicts of MATH-Vision's authors."""
    return (read_quantity(value).has_unit or not read_quantity(option).has_unit) and same_answer(option, value)


def _boxed_text(response: str) -> str:
    """Return what the closing boxes hold, each value once. It is empty if there is no box."""
    return ", ".join(box.text.strip() for box in _last_of_each(final_boxes(response)))


def _boxed_value(gold: str, response: str, boxes: list[Statement]) -> str:
    """Return what the closing boxes hold, as one list. Two values for a gold of one are thus a hedge, and wrong."""
    last = boxes[-1].text.strip()
    if len(last) > LONGEST_ANSWER:
        return last
    expected, parts = len(members(gold[:LONGEST_ANSWER])), members(last)
    if len(boxes) < expected and len(parts) == 1:
        boxes = final_boxes(response, several=True)
        boxes = boxes if len(boxes) == expected else _last_of_each(boxes)
    if len(boxes) == 2 and extraction.ROUNDING.search(extraction.text_between(response, *boxes)):
        return f"{boxes[0].text.strip()} \\approx {last}"
    values = [box.text.strip() for box in boxes]
    # The last box may repeat the others, or sum them up.
    stands_alone = len(values) != expected or len(parts) == expected
    if stands_alone and all(any(same_answer(value, each) for each in [last, *parts]) for value in values[:-1]):
        return last
    return ", ".join(values)


def _last_of_each(boxes: list[Statement]) -> list[Statement]:
    return sorted({box.text.strip(): box for box in boxes}.values())


def _final_answer_after(gold: str, response: str, box: Statement) -> str:
    """Return a "Final answer" that follows the last box and replaces it. A rounded or reworded copy does not."""
    rest = response[box.end :]
    stated = [statement for statement in stated_answers(rest) if _introduces(_FINAL_LABEL, rest, statement)]
    if not stated:
        return ""
    clause = _CLAUSE_END.split(stated[0].text)[0]
    if _is_words(gold):
        words = _words_in(gold, clause)
        return words if len(plain_text(words).split()) == len(plain_text(gold).split()) else ""
    value = extraction.opening_value(clause, numeric=is_number(gold))
    has_more_words = _WORDS.search(plain_text(clause).removeprefix(plain_text(value)))
    is_rounded = re.search(r"\.\d|%|approx|about|roughly", clause) and not re.search(r"\.\d|%", box.text)
    return "" if has_more_words or is_rounded else value


def _stated_value(gold: str, response: str, question: str) -> str:
    """Return the last answer that is stated in words or tags, unless the response goes on to take it back."""
    weak = ""
    for statement in stated_answers(response):
        rest = response[statement.start :]
        clause = _CLAUSE_END.split(statement.text)[0]
        correction = extraction.CORRECTION.search(rest, len(clause))
        if correction and re.search(r"\d", rest[correction.end() :]):
            break
        if _is_words(gold):
            return _words_in(gold, clause)
        if _NUMBERED_STEPS.match(rest):
            continue
        if extraction.opening_value(clause, numeric=is_number(gold)):
            return _value_in(gold, clause, question, stated=True)
        # Before further mathematics, "Answer:" and a sentence only open the working.
        if statement.start >= last_line(response).start or not re.search(r"[\d$=\\]", response[statement.end :]):
            weak = weak or _value_in(gold, clause, question, stated=True)
    return weak


def _words_in(gold: str, clause: str) -> str:
    """Return the "Yes" of "Yes, it does", but all of "Yes, or no"."""
    words, _, remark = clause.strip().partition(", ")
    is_remark = re.match(r"(?:it|the|there|they|he|she|an?|this|that)\b", remark)
    return words if is_remark and "," not in gold else clause.strip()


def _last_sentence(response: str) -> str:
    line = last_line(response).text[-LONGEST_ANSWER:]
    return SENTENCE_END.split(line.rstrip("\N{IDEOGRAPHIC FULL STOP}"))[-1]


def _value_in(gold: str, sentence: str, question: str, *, stated: bool) -> str:
    if _is_words(gold):
        return _words_in(gold, sentence)
    if not _SENTENCE.search(sentence):
        return sentence.strip()
    numeric = is_number(gold)
    opening = extraction.opening_value(sentence, numeric=numeric) if stated else ""
    is_hedged = re.search(r"\bor\b|\d\W* (?:is|was|seems|would be) (?:not|impossible|too|wrong|incorrect)\b", sentence)
    if opening and is_hedged:
        return sentence.strip()
    return opening or extraction.closing_value(sentence, question, numeric=numeric)


def _is_words(gold: str) -> bool:
    return bool(_WORDS.search(read_quantity(gold).value.replace("matrix", ""))) or plain_text(gold).isalpha()
