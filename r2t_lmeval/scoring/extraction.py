"""Finding where a response gives its answer: a box, a statement, or a value in a sentence.

Every search is linear in the length of the text.
"""

import re
from collections import deque
from typing import NamedTuple

from r2t_lmeval.scoring.equivalence import LONGEST_ANSWER
from r2t_lmeval.scoring.notation import list_items
from r2t_lmeval.scoring.units import changes_a_number, unit_symbol

BOX_INSTRUCTION = "Put your final answer within \\boxed{}."
READ_CHARACTERS = 1_000_000  # Several times what a budget of 32,768 tokens yields.
MOST_STATEMENTS = 20
LONGEST_LINK = 100  # Of the text between two boxes of one answer.

CORRECTION = re.compile(
    r"(?i)\b(?:no[,.!]|(?:actually|or rather|my mistake|made an error|that is wrong)\b)|^\W*is wrong"
)
ROUNDING = re.compile(r"(?i)\\approx|≈|\b(?:approximately|about|roughly)\b")
SENTENCE_END = re.compile(r"(?<![A-Z][a-z])\.\**\s+(?=[A-Z(*])|\N{IDEOGRAPHIC FULL STOP}")  # Not that of "St. Louis".

_BOX_START = re.compile(r"\\(?:boxed|fbox)\s*+\{")
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed +(-?\d+(?:\.\d+)?|[A-Z])(?=[.,]?(?:[$\s]|\\[)\]]|$))")
# Only between bare integers: "or 50%" and "or 2 hours" restate a box.
_CLOSING_HEDGE = re.compile(r"(\\boxed\{-?\d+\}[^\w\n]{0,8}or(?: maybe)? )(?:[$*]|\\\()*+(-?\d++)[\s$*\\).]*+$")
_BRACE = re.compile(rf"(?P<box>{_BOX_START.pattern})|\\[\\{{}}]|[{{}}]")
_OPENING_TAG = r"<(?:final[ _])?answer>|<\|begin_of_box\|>|\[answer\]"
_CLOSING_TAG = r"</(?:final[ _])?answer>|<\|end_of_box\|>|\[/answer\]"
_TAG = re.compile(rf"(?i){_OPENING_TAG}|{_CLOSING_TAG}")
_TAGGED = re.compile(rf"(?is)(?:{_OPENING_TAG})((?:(?!{_OPENING_TAG}|{_CLOSING_TAG}).)*+)(?:{_CLOSING_TAG})")
_OR_BETWEEN_TAGS = re.compile(rf"(?i)(?:{_CLOSING_TAG})\W{{0,8}}or\W{{0,8}}?(?:{_OPENING_TAG})")
_SUBJECT = (
    r"answer(?: here| (?:to|for) (?:this|the|your) (?:question|problem))?|ans"
    r"|correct (?!answer)[a-z]+"
    r"|(?:correct|right|best|final) (?:option|choice|statement|one|response)|réponse|respuesta|resposta|antwort"
)
_LIKELY = r"(?:,? (?:most likely|most probably|likely|probably|therefore|thus|then|clearly|indeed|simply|still),?)?"
_ANSWER_PHRASE = re.compile(
    rf"(?=[abcfir答故选#])(?:\b(?:{_SUBJECT})[*_\"'}} ]*+"
    rf"(?:(?:is|est?|ist|(?:should|must|would|will|seems to|appears to) be)\b{_LIKELY}[*_ ]*+:?"
    r"|[:\uff1a=]|[-\u2013\u2014\u2192]++(?=\s)|[-=]>|(?=(?-i:\([A-Z]\))))"
    r"|\bfinal answer[*_ ]*+(?=\n|\d|(?-i:[A-Z]\b))"
    r"|\bI(?: would| will|'d|'ll)? (?:choose|pick|select|go with)(?= (?:option )?[*(]*+(?-i:[A-Z])\b)"
    r"|答案(?:应该|应)?(?:[是为选][:\uff1a]?|[:\uff1a])|故选[:\uff1a]?|选(?= ?(?-i:[A-Z]))"
    r"|^(?:####|(?-i:A:)(?=[^\n]*+\s*+\Z))(?= *+-?[\d,.]++ *+$))(?:[*_]++(?=\s))?\s*+",
    re.IGNORECASE | re.MULTILINE,
)
_SUPPOSITION = re.compile(r"(?i)\b(?:(?:if|whether|suppose|assume|assuming|unless)\b[\w ]{0,20}|(?:wrong|incorrect) )$")
_CHECK = re.compile(r"(?i)\n[*#(_ ]*+(?:let(?: me|'s| us) |to |sanity |double-|quick )?(?:check|verify|verification)\b")
_CONCLUSION = re.compile(
    r"(?i)\b(?:so|thus|therefore|hence|then|answer|finally|gives?|giving|yields?|get|which|wait|sum|total|product"
    r"|we|but|correct)\b|\\(?:implies|Rightarrow|to|therefore)\b"
)
_ALTERNATIVE = re.compile(r"(?i)\b(?:or|alternatively|maybe|otherwise)\b(?:\W*+\w++){0,6}\W*+$")
_JOINER = re.compile(r"\band\b|[,;和]")
_BETWEEN_DISPLAYS = re.compile(r"(?:[\s$*&/-]|\\[\\()\[\],; ]|\\q?quad|\b[a-zA-Z](?:_\{?\d\}?)? ?=)*+")

# What ends a run of mathematics: a word, a line, a tag, or punctuation that no formula holds.
_BREAK = re.compile(
    r"\\(?:text|textbf|mathrm|mbox)\{[^{}\d]*\}(?:\^\{?-?\d\}?)?|\\(?:implies|Rightarrow|therefore)\b"
    r"|(?<![\\\w{^])(?!(?:sqrt|pi|sin|cos|tan|log|ln|exp)\b)(?:[^\W\d_]{2,}(?:'\w+)?(?:\^\{?\d\}?)?|[aI](?= [a-z\d]))"
    r"|[^\x00-\u2dff]+|\n|[.:;?](?=[\s*]|$)|(?<=[a-z*]):|<[/|]?[a-z_|]{2,}>|<<[^<>]*>>|[|\"→⇒]"
)
_NUMERAL = re.compile(r"(?<![\d^_])(?<![\^_]\{)\d")  # Not an exponent or an index.
_MATHEMATICS = re.compile(r"\d|\\[a-zA-Z(]|[a-zA-Z]\$|\$[a-zA-Z]|[=^√π]")
_JOINED_VALUES = re.compile(r"(?i)[ ,]*(?:\\text\{)? ?(?:or|and|to)(?: maybe| perhaps| possibly)? ?\}? *")
_QUALIFIER = re.compile(
    r"(?i)(?:\bnot|n't(?: be)?|\bcannot be|\b(?:more|less|greater|fewer) than|\b(?:root|power) of|\bminus|\bnegative"
    r"|\d (?:times|plus|over|out of|divided by|choose)) *$"
)
_INLINE_FORMULA = re.compile(r"\$[^$\n]++\$(?!\d)|\\\((?:(?!\\[()]).)++\\\)")
_NEXT_WORD = re.compile(r"[ $*]*(?:\\[), ])*(?:\\text\{ ?)?([a-zA-Z]+)(?![/^a-zA-Z])")
_SCALE = re.compile(r"dozen|hundred|thousand|[a-z]+illion|squared|cubed|factorial|percent")
_BOLD = re.compile(r"\*\*[^*\n]+\*\*|\\(?:textbf|mathbf)\{[^{}]*\}")
_AFTER_IS = re.compile(r"\b(?:is|are|was|be|equals|get)\W*$")
_CIRCUMSTANCE = re.compile(r"(?i)\b(?:in|within|after|over|during|for|per|among|out of|with)(?: the| all| these)?\W*$")
# What comes before a number that the sentence only refers to: "the 4 red ones", "Step 3", "Adding 2", "After 5 days".
_MENTION = re.compile(r"\b(?:(?i:the|rather than|instead of|step|case)|[A-Z][a-z]+ing|After|With|In|For)$")
_HEDGE = re.compile(r"\b(?:otherwise|or else|maybe|perhaps|possibly)\b")
_PLAIN_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_ORDINAL = re.compile(r"\d(?:st|nd|rd|th)$")
_EDGE = " \t\r*#,`"


class Statement(NamedTuple):
    """A place where the response gives an answer. Of two, the greater is the later."""

    start: int
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def ending(response: str) -> str:
    """Return the part of a response that is graded. It is empty if a box was cut off while replacing an earlier one."""
    response = _BOX_WITHOUT_BRACES.sub(r"\\boxed{\1}", response[-READ_CHARACTERS:])
    response = _CLOSING_HEDGE.sub(r"\1\\boxed{\2}", _OR_BETWEEN_TAGS.sub(" or ", response))
    before, _, last = response.rpartition("\\boxed{")
    if last.count("}") > last.count("{") or "\n\n" in last.rstrip():
        return response
    closed = boxes(response)
    if not closed or closed[-1].start > len(before):
        return response
    is_repeat = last.strip() and closed[-1].text.strip().startswith(last.strip())
    return response if is_repeat else ""


def boxes(response: str) -> list[Statement]:
    """Return the last few closed boxes that are not empty, in order; of nested boxes, the innermost."""
    first = _BOX_START.search(response)
    open_braces: list[int | None] = []
    found: deque[Statement] = deque(maxlen=MOST_STATEMENTS)
    for brace in _BRACE.finditer(response, first.start()) if first else ():
        if brace["box"]:
            open_braces.append(brace.end())
        elif brace[0] == "{":
            open_braces.append(None)
        elif brace[0] == "}" and open_braces:
            start = open_braces.pop()
            if start is None or (found and start < found[-1].start):
                continue
            if response[start : brace.start()].strip():
                found.append(Statement(start, response[start : brace.start()]))
    return list(found)


def final_boxes(response: str, *, several: bool = False) -> list[Statement]:
    """Return the last box, and those before it that are listed with it or offered as its alternatives.

    Where `several` values are expected, boxes belong together unless one corrects another.
    """
    found = boxes(response)
    group = found[-1:]
    for box in reversed(found[:-1]):
        link = text_between(response, box, group[0])
        if CORRECTION.search(link) or not (several or _joins_boxes(link)):
            break
        group.insert(0, box)
    return group


def text_between(response: str, box: Statement, next_box: Statement) -> str:
    return response[box.end + 1 : next_box.start].rpartition("\\")[0]


def _joins_boxes(link: str) -> bool:
    if len(link) > LONGEST_LINK:
        return False
    if _ALTERNATIVE.search(link) or ROUNDING.search(link):
        return not re.search(r"(?i)\b(?:so|thus|therefore|hence|final)\b", link)
    if _CONCLUSION.search(link) or SENTENCE_END.search(link) or re.search(r"[+^]|\\(?:cdot|times)", link):
        return False
    return bool(_JOINER.search(link) or _BETWEEN_DISPLAYS.fullmatch(link))


def stated_answers(response: str) -> list[Statement]:
    """Return the last few answers in tags, or after "Answer:", "the answer is" and their like, latest first."""
    tagged = deque(_TAGGED.finditer(response), maxlen=MOST_STATEMENTS)
    found = [Statement(each.start(1), each[1].strip()[-LONGEST_ANSWER:]) for each in tagged]
    for phrase in deque(_ANSWER_PHRASE.finditer(response), maxlen=MOST_STATEMENTS):
        if not _SUPPOSITION.search(response[max(0, phrase.start() - 40) : phrase.start()]):
            rest = response[phrase.end() : phrase.end() + LONGEST_ANSWER]
            # A display often starts on the line after its opening mark.
            display = re.match(r"(?:\\\[|\$\$)\s*\n\s*", rest)
            skipped = display.end() if display else 0
            line = _TAG.split(rest[skipped:].partition("\n")[0])[0]
            found.append(Statement(phrase.end() + skipped, line))
    return sorted((statement for statement in found if statement.text.strip()), reverse=True)


def without_closing_check(response: str) -> str:
    """Drop a last paragraph that only checks the answer before it."""
    check = _CHECK.search(response, max(0, response.rstrip().rfind("\n\n")))
    if not check or CORRECTION.search(response, check.start()) or _CONCLUSION.search(last_line(response).text[:10]):
        return response
    return response[: check.start()]


def last_line(response: str) -> Statement:
    """Return the last line that is more than a code fence or a display's closing mark."""
    text = response.rstrip().removesuffix("\\]").rstrip("`$ \t\r\n")
    start = text.rfind("\n") + 1
    return Statement(start, text[start:].strip())


def opening_value(sentence: str, *, numeric: bool) -> str:
    """Return the value with which a sentence starts, if it does."""
    spans = _value_spans(sentence, numeric)
    if not spans or re.search(r"[^\W\d]", re.sub("approximately|about|roughly|exactly", "", sentence[: spans[0][0]])):
        return ""
    return _value(sentence, *spans[0], numeric)


def closing_value(text: str, question: str, *, numeric: bool) -> str:
    """Return the answer among the values of the last sentence that has any. Unless `numeric`, any mathematics is one.

    A value is taken whole: the 5 of 3\\sqrt{5}, or of "4 or 5", never stands alone. In "she packs 96 jars in 4 hours",
    it is the one in bold, else one that the `question` did not give, else one that is no circumstance, else the last.
    One that is only mentioned comes after all others, and a sentence that hedges between several has no answer.
    """
    if numeric and (last_digit := re.search(r"\d", text[::-1])):
        text = text[: len(text) - last_digit.start() + 40]
    text = text[-LONGEST_ANSWER:]
    spans = _value_spans(text, numeric)
    if not spans:
        return ""
    earlier = text[: spans[-1][0] + 1]
    sentence_start = max([earlier.rfind("\n"), *(found.start() for found in SENTENCE_END.finditer(earlier))])
    spans = [span for span in spans if span[0] >= sentence_start]
    if len(spans) > 1 and _HEDGE.search(text, spans[0][1]):
        return ""
    # Bold text with a colon is a heading, such as "Step 3:".
    bold = [found for found in _BOLD.finditer(text) if ":" not in text[found.end() - 3 : found.end() + 1]]
    given = set(_PLAIN_NUMBER.findall(question))

    def rank(span: tuple[int, int]) -> tuple[int, ...]:
        start, end = span
        before, numbers = text[:start][-20:], _PLAIN_NUMBER.findall(text, start, end)
        is_bold = any(_NUMERAL.search(text, max(start, found.start()), min(end, found.end())) for found in bold)
        is_result = "=" in text[start:end] or bool(_AFTER_IS.search(before))
        is_given = bool(numbers) and given.issuperset(numbers)
        is_new, is_central = is_result or not is_given, is_result or not _CIRCUMSTANCE.search(before)
        return is_result or not _MENTION.search(before), is_bold, is_new, is_central, start

    return _value(text, *max(spans, key=rank), numeric)


def _value_spans(text: str, numeric: bool) -> list[tuple[int, int]]:
    """Return where the values are. Those that are joined by "and", "or" or "to" make one."""
    formulas = [range(*found.span()) for found in _INLINE_FORMULA.finditer(text)]
    edges = [0]
    for found in _BREAK.finditer(text):
        is_in_formula = any(found.start() in formula for formula in formulas)
        if not (is_in_formula and re.fullmatch("(?!or|and)[a-zA-Z]{2,3}", found[0])):  # There, ab is a product.
            edges += found.span()
    edges.append(len(text))
    spans: list[tuple[int, int]] = []
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        if (_NUMERAL if numeric else _MATHEMATICS).search(text, start, end):
            if spans and _JOINED_VALUES.fullmatch(text, spans[-1][1], start):
                start = spans.pop()[0]
            spans.append((start, end))
    return spans


def _value(text: str, start: int, end: int, numeric: bool) -> str:
    value = _without_stray_marks(text[start:end])
    items = list_items(value)
    name, equals, _ = items[-1].partition("=")
    if numeric and equals and not any(item.startswith(name) for item in items[:-1]):
        value = items[-1]  # The end of "m = 2, n = 3 and m + n = 5", but not of "x = 2 or x = 3".
    if "=" not in value and (qualifier := _QUALIFIER.search(text[:start].rstrip(_EDGE)[-40:])):
        return f"{qualifier[0]} {value}"
    following = _NEXT_WORD.match(text, end)
    word = following[1] if following and not text[start:end].rstrip().endswith((",", "(")) else ""
    is_unit = unit_symbol(word) and word != "in" and not changes_a_number(word) and not _ORDINAL.search(value)
    if is_unit or _SCALE.fullmatch(word):
        return f"{value} \\text{{{word}}}"
    return re.sub(r"^([\d.,]+) ([a-zA-Z])(?:\^\{?\d\}?)?$", r"\1", value)  # In a sentence, 12 m is twelve metres.


def _without_stray_marks(piece: str) -> str:
    """Drop the sentence's own punctuation, and the brackets whose partners lie outside the piece."""
    value = re.sub(r"\\[()\[\]]|\\?\$|\*\*(?![\w(])|(?<![\w)])\*\*", "", piece).strip(_EDGE)
    value = re.sub(r"^(?:[-=] |[)\]}], )|(?<=\d)[-/]$| -$|\\[,;]?$", "", value).strip(_EDGE)
    surplus = sum(map(value.count, "([{")) - sum(map(value.count, ")]}"))
    if surplus > 0:
        value = value[:-1] if value.endswith(tuple("([{")) else re.sub(r"^[(\[{]", "", value)
    elif surplus < 0:
        value = value[:-1] if value.endswith(tuple(")]}")) else re.sub(r"^[)\]}]", "", value)
    return value.strip(_EDGE)
