"""Bringing a short answer to one spelling, without markup that does not change what it says, and reading numbers."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from r2t_lmeval.problems import SPACING

FEWEST_ROUNDED_DIGITS = 3
FLOAT_DIGITS = 15  # A spreadsheet's or a float's further digits are noise.

_FULL_WIDTH = {chr(code + 0xFEE0): chr(code) for code in range(ord("!"), ord("~"))}
_SYMBOLS = str.maketrans(
    _FULL_WIDTH
    | {
        "\N{ZERO WIDTH SPACE}": "",
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{GREEK SMALL LETTER PI}": r"\pi ",
        "\N{GREEK SMALL LETTER MU}": r"\mu ",
        "\N{MICRO SIGN}": r"\mu ",
        "\N{GREEK CAPITAL LETTER OMEGA}": r"\Omega ",
        "\N{INFINITY}": r"\infty ",
        "\N{ALMOST EQUAL TO}": r"\approx ",
        "\N{LESS-THAN OR EQUAL TO}": r"\le ",
        "\N{GREATER-THAN OR EQUAL TO}": r"\ge ",
        "\N{NOT EQUAL TO}": r"\ne ",
        "\N{IDENTICAL TO}": r"\equiv ",
        "\N{PLUS-MINUS SIGN}": r"\pm ",
        "\N{UNION}": r"\cup ",
        "\N{ELEMENT OF}": r"\in ",
        "\N{FOR ALL}": r"\forall ",
        "\N{MATHEMATICAL LEFT ANGLE BRACKET}": "(",
        "\N{MATHEMATICAL RIGHT ANGLE BRACKET}": ")",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{PRIME}": "'",
        "\N{IDEOGRAPHIC FULL STOP}": ".",
        "\N{FULLWIDTH COMMA}": ", ",
        "~": " ",
    }
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SUBSCRIPTS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
_SWITCHES = "left|right|[bB]igg?[lr]?|displaystyle|textstyle|textdollar|rm|bf|it|tt|sf|[lL]arge|LARGE|[hH]uge|small"
_PARENTHESISED = r"\(((?:[^()]|\([^()]*+\))*+)\)"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<!\\)\\! *", ""),  # With its space, since the 45,\! 210 of LaTeX is one number.
        (rf"(?<!\\)\\[()\[\]]|\\?\$|[€£`]|\\(?:left|right)\.|\\(?:{_SWITCHES})(?![a-zA-Z])", ""),
        (r"\\(?:textcolor|colorbox|color) ?(?:\[\w+\])?\{[^{}]*\} ?(?=\{)", r"\\emph"),
        (r"\\(?:color|hspace\*?) ?\{[^{}]*\}|\{\}(?=\^)|(?<=\\\\)\[\d[\w.]*\]", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad", " "),
        (r"\s+", " "),
        (r"(?i)\b(?:the )?(?:final )?answer(?::| is\b:?) ?", ""),
        (r"\{,\} ?", ","),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(?:\{(\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))", r"\\frac{\1\2}{\3\4}"),
        (r"\\?%|\bper ?cent\b", "%"),
        (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree|\bdegrees?\b", "°"),
        (r"(\\(?:sin|cos|tan|cot|sec|csc)(?:\^\{?\d\}?)?) ?(\()?([\d.]+)°(?(2)\))", r"\1(\\frac{\3\\pi}{180})"),
        (r"(?<=\d)(?:\^\{?)?(?:\\[a-z]+\{[ -]?(?:st|nd|rd|th)\}|-?(?:st|nd|rd|th)\b)(?:\}$)?$", ""),  # 14th.
        (r"(?<![\w^.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # A mixed number, not a product or a sum.
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"^<([^<>]*,[^<>]*)>$", r"(\1)"),
        (r"^([(\[][^()\[\]]*,[^()\[\]]*[)\]])\^\{?(?:T|\\top)\}?$", r"\1"),  # A column, written on one line.
        (r"\\(?:operatorname|text|mathrm)\{(gcd|lcm)\}|(?<!\\)\b(gcd|lcm)(?=\()", r"\\\1\2"),
        (r"\\varnothing|∅", r"\\emptyset"),
        (r"\\var(?=epsilon|phi|theta|rho)", r"\\"),
        (r"_([a-zA-Z\d])(?![a-zA-Z\d])", r"_{\1}"),
        (r"\^ ?\\prime|\^\{ ?\\prime ?\}", "'"),
        (r"\^\{ ?\\prime ?\\prime ?\}", "''"),
        # Mathematics as a programmer types it.
        (r"\b(?:np|numpy|math)\.(?=[a-z]+\(|pi\b)", ""),
        (r"(?<=[\w)])(?:\*\*| \*\* )(?=[\w(-])", "^"),
        (r"\^(-\d+)", r"^{\1}"),
        (rf"\^ ?{_PARENTHESISED}", r"^{\1}"),
        (r"√ ?(\d+|[a-z])", r"\\sqrt{\1}"),
        (rf"(?:√|\\?sqrt) ?{_PARENTHESISED}", r"\\sqrt{\1}"),
        (r"(?<![\\a-zA-Z{])(pi\b|(?:exp|ln|log|(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc)(?=\())", r"\\\1"),
        (rf"\babs{_PARENTHESISED}", r"|\1|"),
        (r"<=|\\leq(?:slant)?", r"\\le "),
        (r">=|\\geq(?:slant)?", r"\\ge "),
    ]
]
_FONTS = "boxed|fbox|mathbf|boldsymbol|bm|textbf|textit|mathit|mathtt|texttt|mathsf|textsf|textsc|emph|underline"
_BRACED = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}"
_EMPHASIS = re.compile(rf"(?:\\(?:{_FONTS}) ?|^(?={_BRACED}$)){_BRACED}")
UPRIGHT = re.compile(r"\\(?:text|textrm|textnormal|mathrm|mbox) ?\{((?:[^{}]|\{[^{}]*+\})*+)\}")
_MOST_NESTED_FONTS = 3
_GROUPED_DIGITS = re.compile(r"[-+]?[1-9]\d{0,2}(?:[, ]\d{3})+(?:\.\d+)?")
_DECIMAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?", re.ASCII)
_FRACTION = re.compile(r"(-?)(?:\\frac\{(-?\d+)\}\{(0*[1-9]\d*)\}|(\d+)/(0*[1-9]\d*))", re.ASCII)
_JOINING_WORD = r"(?:\\(?:text|textrm|mathrm|mbox) ?\{ ?,? ?(?:and|or|OR) ?\}|(?<= )(?:and|or|OR)(?= ))"
_LIST_TOKEN = re.compile(
    rf"(?P<separator>(?:[,;] ?)?{_JOINING_WORD}|[,;])|(?P<opening>[(\[{{])|(?P<closing>[)\]}}])"
    r"|(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)"  # The commas of 1,000,000 separate nothing.
)
_RECURRING = re.compile(r"(?P<sign>-?)(?P<whole>\d*\.)(?P<fixed>\d*)\\(?:overline|bar)\{(?P<period>\d+)\}", re.ASCII)
_POWER_OF_TEN = re.compile(r"(?<=\d)(?:\\times|\\cdot|\*|x)10\^(?:\{([-+]?\d{1,3})\}|(\d{1,3}))$")


@lru_cache(maxsize=4096)
def without_markup(answer: str) -> str:
    """Return `answer` without dollar signs, colours, spacing commands, emphasis or a closing full stop."""
    if answer.isascii() and answer.isdigit():
        return answer
    text = unicodedata.normalize("NFC", answer).translate(_SYMBOLS)
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub("[₀-₉]+", lambda index: f"_{{{index[0].translate(_SUBSCRIPTS)}}}", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    for _ in range(_MOST_NESTED_FONTS):
        text = _EMPHASIS.sub(r"\2", text.strip())
    return " ".join(text.lstrip('*" ').rstrip('*". ').split())


def plain_text(answer: str) -> str:
    """Return `answer` without its markup, and without the upright font that marks words and units."""
    return without_markup(UPRIGHT.sub(r"\1", without_markup(answer)))


def exact_number(value: str) -> Fraction | None:
    """Return the value of an integer, a decimal or a fraction of integers; None for anything else."""
    if _GROUPED_DIGITS.fullmatch(value):
        value = re.sub("[, ]", "", value)
    value = compact(value)
    if _DECIMAL.fullmatch(value):
        return Fraction(value)
    if fraction := _FRACTION.fullmatch(value):
        numerator, denominator = (int(part) for part in fraction.groups()[1:] if part)
        return Fraction(-numerator if fraction[1] else numerator, denominator)
    return None


def compact(value: str) -> str:
    """Drop spaces, except between digits: the list 1 2 is not 12."""
    return SPACING.sub("", value)


def list_items(answer: str) -> list[str]:
    """Split at the commas, "and"s and "or"s that are outside all brackets. One item is returned as a list of one."""
    text = without_markup(answer)
    if whole := UPRIGHT.fullmatch(text):
        text = whole[1]
    items, start, depth = [], 0, 0
    for token in _LIST_TOKEN.finditer(text):
        depth += bool(token["opening"]) - bool(token["closing"])
        if token["separator"] and depth == 0:
            items.append(text[start : token.start()].strip())
            start = token.end()
    items.append(text[start:].strip())
    return [item for item in items if item] or [""]


def read_number(value: str) -> Fraction | None:
    """Return the value of an integer, a fraction of integers, or a decimal, which may recur or have a power of ten."""
    if recurring := _RECURRING.fullmatch(value):
        start = Fraction(recurring["whole"] + recurring["fixed"] + "0")
        tail = Fraction(int(recurring["period"]), (10 ** len(recurring["period"]) - 1) * 10 ** len(recurring["fixed"]))
        return -(start + tail) if recurring["sign"] else start + tail
    number = exact_number(value)
    return exact_number(_with_e_notation(value)) if number is None else number


def rounding_margin(gold: str) -> Fraction:
    """Return half a unit of the last digit of a decimal that may have been rounded, and 0 for any other gold answer."""
    text = _with_e_notation(gold).replace(",", "").replace(" ", "")
    if not re.search(r"\.\d", text) or exact_number(text) is None:
        return Fraction(0)
    _, digits, exponent = Decimal(text).as_tuple()
    if len(digits) < FEWEST_ROUNDED_DIGITS:
        return Fraction(0)
    return Fraction(10) ** (int(exponent) + max(0, len(digits) - FLOAT_DIGITS)) / 2


def is_near(gold: Fraction, given: Fraction, margin: Fraction, tolerance: float | None) -> bool:
    """Tell whether `given` is within a relative `tolerance` of the gold or, with none, rounds to it (half up)."""
    if tolerance is not None:
        return abs(given - gold) <= Fraction(str(tolerance)) * abs(gold)
    excess = given - gold if gold > 0 else gold - given
    return given == gold or -margin <= excess < margin


def _with_e_notation(value: str) -> str:
    return _POWER_OF_TEN.sub(r"e\1\2", compact(value))
