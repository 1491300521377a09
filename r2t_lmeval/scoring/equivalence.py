"""Whether two short answers say the same. Numbers, words and lists are settled here; only expressions need algebra."""

import re
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import product, zip_longest
from statistics import fmean

from r2t_lmeval.scoring import symbolic
from r2t_lmeval.scoring.notation import (
    UPRIGHT,
    compact,
    is_near,
    list_items,
    plain_text,
    read_number,
    rounding_margin,
    without_markup,
)
from r2t_lmeval.scoring.units import Quantity, is_number, read_quantity

LONGEST_ANSWER = 1_000
MOST_SIGNS = 3  # Each ± doubles the number of values.

# As algebra, "dog" would equal "god", and the date 2024-01-02 would equal 2024-02-01.
_LITERAL = re.compile(r"(?:[^\W\d]|[ ,.'?!]|(?<=\w\w)-)+|\d+([-/:.])\d+(?:\1\d+)+|\d+(?::\d\d)+[-.][\d:]+|\d\d?:\d\d")
_RANGE = re.compile(r"(\d+(?:\.\d+)?)(?: ?-+ ?| to )(\d+(?:\.\d+)?)")
# Letters that are a word, whose case is free, and not a product of variables such as mgh.
_WORD = re.compile(r"(?i)\b(?=[a-z]*[aeiouy])[a-z]{3,}\b|^no$|[^\W\dA-Za-z_]{2}")
_TRUTH_VALUES = {"yes": "true", "no": "false"}
_EXPLAINED_REPLY = re.compile(r"(?i)(yes|no),? (?:such|it|there|they|the|this)\b(?!.*\b(?:yes|if|unless|but)\b)")
_FORMULA = re.compile(r"[\\^_=+*/<>]|\b[a-zA-Z] ?-|- ?[a-zA-Z]\b|[a-z][A-Z][a-z]?\b")
_OPTION_LABEL = re.compile(r"\(?([a-eA-E])\)")
_GENERALITY = re.compile(
    r"(?<=\S),? ?\(?"
    r"(?:(?:\bfor (?:all|any|every|each|some(?= (?:constant|integer|[cCkK]\b)))\b|\\forall|,(?= ?[a-z] ?\\in))"
    r"(?: ?(?:real|positive|natural|number|integer|constant|value)s?\b| of\b| ?,? ?[a-zA-Z]\b"
    r"| ?\\in ?\\mathbb ?\{?[A-Z]\}?(?:\^\{?\+\}?)?)++"
    r"|\bwhere [a-zA-Z] is (?:an?|any|some) (?:arbitrary |real )?(?:constant|integer|number))\)?$"
)
_BRACKETED = re.compile(r"([(\[])([^()\[\]]*,[^()\[\]]*)([)\]])")
_NAMED_POINT = re.compile(r"\(([^()=]+)\) ?= ?\(([^=]+)\)")
_SET = re.compile(r"(?:[a-zA-Z] ?(?:=|\\in) ?)?\\\{((?:(?!\\[{}]).)*)\\\}")
_SET_BUILDER = re.compile(r"\\\{ ?[a-zA-Z] ?(?:\\in ?\\mathbb ?\{R\} ?)?(?:\||:|\\mid) ?(.*)\\\}")
_NUMERAL_INDEX = re.compile(r"\d_\{?(\w+)")
_INEQUALITY = re.compile(r"[<>]|\\(?:le|ge|lt|gt|ne|neq)(?![a-zA-Z])")
_EITHER_SIGN = re.compile(r"(?<![_^])\\pm(?![a-zA-Z}]) ?")  # Not the index of E_±.
_EQUALS = re.compile(r"(?<!!)=")
_ASSIGNMENT = re.compile(r"\\?[a-zA-Z]+(?:_[\w{}\\ ]+)? ?=")
_EQUAL_NAMES = re.compile(r"(?:[a-zA-Z](?:_\{\w+\})? ?= ?){2}")  # As in a = b = 1.
_IMPLICIT_EQUATION = re.compile(r"[^=()]*[a-zA-Z][^=()]*[-+][^=]*= ?-?\d+")  # Such as the line 2x + y = 0.
_CONDITION = re.compile(r"\D*\d.*[ {](?:if|when|at|for|where)[ }].*=")  # "2 when x = 5" does not say 5.
_APPROXIMATELY = re.compile(r"\(? ?(?:\\approx|\\sim(?:eq)?(?![a-z])|\b(?:approximately|about|roughly)\b(?![ )}]*$))")


def same_answer(gold: str, given: str, tolerance: float | None = None) -> bool:
    """Tell whether `given` is the gold answer. With a relative `tolerance`, numbers need only be that near to it."""
    if max(len(gold), len(given)) > LONGEST_ANSWER:
        return gold == given
    if same_text(gold, given):
        return True
    if _spelling(gold) in _TRUTH_VALUES.values() and (reply := _EXPLAINED_REPLY.match(plain_text(given))):
        return same_text(gold, reply[1])
    golds, givens = members(gold), members(given)
    if len(golds) != len(givens):
        if re.fullmatch("[A-J]{2,}", letters := plain_text("".join(golds))):  # Options, as ABD or as A, B, D.
            return letters == plain_text("".join(givens))
        golds, givens = _ungrouped(golds, given), _ungrouped(givens, gold)
    if len(golds) == len(givens):
        return _same_members(golds, givens, tolerance)
    is_choice = min(len(golds), len(givens)) == 1 and re.search(r"(?i)\bor\b", given if len(golds) == 1 else gold)
    if is_choice and all(_same_item(*pair, tolerance) for pair in product(golds, givens)):
        return True  # Spellings of one value, as in "1/2 or 0.5".
    # The list 1, 2 may be the point (1, 2), but the set of the two is not.
    (point, *others), listed = sorted([golds, givens], key=len)
    is_point = not others and point.endswith((")", "]")) and _last_side(point).count(",") + 1 == len(listed)
    if not is_point or re.search(r"\\\{|\\pm", gold + given):
        return False
    sides = _last_side(point), f"({', '.join(map(_last_side, listed))})"
    return _same_item(*sides, tolerance) if listed is givens else _same_item(*sides[::-1], tolerance)


def same_text(gold: str, given: str) -> bool:
    """Compare as written, apart from markup, spacing and the case of words."""
    return gold == given or (_spelling(gold) == _spelling(given) and bool(_spelling(gold)))


def group_votes(answers: Sequence[str], tolerance: float | None = None) -> list[int | None]:
    """Return the number of each answer's group of equal answers, counted from 0. An empty answer is in none.

    The gold answer plays no part, or right answers would pool their votes more easily than wrong ones. An answer must
    equal every member of its group, both ways round: 50% equals 0.5 and 50, but those two are never one vote.
    """

    def equal(one: str, other: str) -> bool:
        return same_answer(one, other, tolerance) and same_answer(other, one, tolerance)

    groups: list[list[str]] = []
    for answer in filter(None, dict.fromkeys(answers)):
        group = next((group for group in groups if all(equal(answer, member) for member in group)), None)
        if group:
            group.append(answer)
        else:
            groups.append([answer])
    numbers = {answer: number for number, group in enumerate(groups) for answer in group}
    return [numbers.get(answer) for answer in answers]


def majority_score(votes: Sequence[int | None], verdicts: Sequence[int]) -> float:
    """Return maj@K (Wang et al., 2023). A tie scores what breaking it at random would on average."""
    sizes: Counter[int | None] = Counter(vote for vote in votes if vote is not None)
    most = max(sizes.values(), default=0)
    return fmean(verdict for vote, verdict in zip(votes, verdicts, strict=True) if sizes[vote] == most) if most else 0.0


@lru_cache(maxsize=4096)
def _spelling(answer: str) -> str:
    text = plain_text(answer)
    if label := _OPTION_LABEL.fullmatch(text):
        return label[1].lower()
    is_words = _WORD.search(text) and not _FORMULA.search(text)
    return compact(_TRUTH_VALUES.get(text.casefold(), text.casefold()) if is_words else text)


def members(answer: str) -> list[str]:
    """Return the values in a list or a finite set. Inequalities stay together, since they describe one set."""
    text = without_markup(answer)
    shortened, has_generality = _GENERALITY.subn("", " ".join(UPRIGHT.sub(r" \1 ", text).split()))
    text = shortened if has_generality else text  # A closing "for all real x" restricts nothing.
    if _INEQUALITY.search(text):
        builder = _SET_BUILDER.fullmatch(text)
        return [builder[1] if builder else text]
    braced = _SET.fullmatch(text)
    return [
        value for item in list_items(braced[1] if braced and braced[1].strip() else text) for value in _signed(item)
    ]


def _signed(item: str) -> list[str]:
    """Return the two values of 1 ± 2."""
    text = item if "\\pm" in item else item.replace("\\mp", "\\pm")
    if not 0 < len(_EITHER_SIGN.findall(text)) <= MOST_SIGNS:
        return [item]
    text = re.sub(r"(?<=\d) ?(?=\\pm ?\d)", "+", text)  # Or 1-2 would be a range.
    choices = (_EITHER_SIGN.sub(sign, text, count=1).replace("\\mp", other) for sign, other in ("+-", "-+"))
    return [value for choice in choices for value in _signed(choice)]


def _ungrouped(items: list[str], other: str) -> list[str]:
    """Beside an `other` answer that is a list, read 100,200 as two numbers, and (x, y) = (1, 2) as two equations."""
    if len(items) > 1:
        return items
    if "=" in other and (named := _NAMED_POINT.fullmatch(items[0])):
        return [f"{name}={value}" for name, value in zip_longest(*map(list_items, named.groups()))]
    return items[0].split(",") if re.fullmatch(r"-?\d{1,3}(?:,[1-9]\d\d)+", items[0]) else items


def _same_members(golds: list[str], givens: list[str], tolerance: float | None) -> bool:
    """Pair each gold with an item of its own, in any order, so that repeats count."""
    unpaired = list(givens)
    for gold in golds:
        nearest_first = sorted(unpaired, key=lambda given: len(unpaired) > 1 and not same_text(gold, given))
        partner = next((given for given in nearest_first if _same_item(gold, given, tolerance)), None)
        if partner is None:
            return False
        unpaired.remove(partner)
    return not unpaired


def _same_item(gold: str, given: str, tolerance: float | None) -> bool:
    if _APPROXIMATELY.search(gold) or _APPROXIMATELY.search(given):
        return any(
            _same_item(gold_side, given_side, tolerance)
            for gold_side in _approximate_sides(gold)
            for given_side in _approximate_sides(given)
        )
    if _EQUAL_NAMES.match(gold) and "=" in given:  # math-verify would compare only the ends of the chain.
        return _same_members(_EQUALS.split(gold), _EQUALS.split(given), tolerance)
    name = _ASSIGNMENT.match(gold)
    names_one_number = name and compact(given).startswith(compact(name[0])) and is_number(_last_side(gold))
    if bool(_CONDITION.match(gold)) != bool(_CONDITION.match(given)):
        return False
    if not _EQUALS.search(gold):
        given = _last_side(given)
    elif not _EQUALS.search(given) and _IMPLICIT_EQUATION.fullmatch(gold):
        return False  # math-verify would take its right side for the answer.
    elif names_one_number or (name and not _EQUALS.search(given)):
        gold, given = _last_side(gold), _last_side(given)
    expected, found = read_quantity(gold), read_quantity(given)
    if found.measure and not expected.has_unit:  # Beside "5 metres", the gold answer "5 m" is no product.
        expected = read_quantity(re.sub(r"^([\d.]+) ([a-zA-Z])$", r"\1 \\text{\2}", gold))
    if expected.unit_conflicts_with(found):
        return False
    return _same_value(expected.value, found.value, tolerance) or _same_share(expected, found, tolerance)


def _approximate_sides(answer: str) -> list[str]:
    """Return the exact value and the rounded one of `√2 ≈ 1.41`. A name, as in `v ≈ 3`, is neither."""
    text = re.sub(r"\\[a-z]+\{([^{}]*(?:approximately|about|roughly)[^{}]*)\}", r"\1", answer)
    sides = [side.strip() for side in _APPROXIMATELY.split(text)]
    first, last = sides[0], sides[-1].removesuffix(")" * (sides[-1].count(")") - sides[-1].count("(")))
    return [first, last] if re.search(r"(?<![_{])\d|\\pi|\\frac|\\sqrt", first) else [last]


def _last_side(answer: str) -> str:
    """Return the 7 of `x = 3 + 4 = 7`."""
    side = _EQUALS.split(answer)[-1].strip()
    is_whole = all(side.count(opening) == side.count(closing) for opening, closing in ("{}", "()")) or "," in side
    return side if is_whole and not _INEQUALITY.search(answer) else answer


def _same_value(gold: str, given: str, tolerance: float | None) -> bool:
    if not gold or not given:
        return False
    if same_text(gold, given) or (gold in set("abcde") and given == gold.upper()):
        return True
    gold_number, given_number = read_number(gold), read_number(given)
    if gold_number is not None and given_number is not None:
        return is_near(gold_number, given_number, rounding_margin(gold), tolerance)
    gold_range, given_range = _RANGE.fullmatch(gold), _RANGE.fullmatch(given)
    if gold_range and given_range:
        return list(map(Fraction, gold_range.groups())) == list(map(Fraction, given_range.groups()))
    if gold_range or given_range:
        return False
    # Letters alone could be a word or an order, so they count as a product only beside a formula, such as m \cdot g.
    if _LITERAL.fullmatch(gold) and not (gold.isalpha() and re.search(r"\\(?:cdot|times|frac)|[*/^]", given)):
        return same_text(gold, given.strip("( )"))
    if gold_number is not None and not re.search(r"[\d\\]", given):
        return False  # Words are no number, and need no child process to tell.
    if _same_coordinates(gold, given, tolerance):
        return True
    if _NUMERAL_INDEX.findall(gold) != _NUMERAL_INDEX.findall(given):
        return False  # math-verify drops a numeral's base.
    return symbolic.equal(_as_latex(gold), _as_latex(given)) or _is_near_in_value(gold, given, tolerance)


def _same_coordinates(gold: str, given: str, tolerance: float | None) -> bool:
    """Compare tuples and intervals place by place, so that units and rounding count as they do elsewhere."""
    first, second = _BRACKETED.fullmatch(gold), _BRACKETED.fullmatch(given)
    if not first or not second or first.group(1, 3) != second.group(1, 3):
        return False
    golds, givens = first[2].split(","), second[2].split(",")
    return len(golds) == len(givens) and all(
        _same_item(one.strip(), other.strip(), tolerance) for one, other in zip(golds, givens, strict=True)
    )


def _is_near_in_value(gold: str, given: str, tolerance: float | None) -> bool:
    margin = rounding_margin(gold)
    if not margin and not tolerance:
        return False
    gold_value, given_value = (symbolic.real_value(_as_latex(side)) for side in (gold, given))
    return gold_value is not None and given_value is not None and is_near(gold_value, given_value, margin, tolerance)


def _same_share(expected: Quantity, found: Quantity, tolerance: float | None) -> bool:
    """Compare a percentage with a plain share: 50% is 0.5."""
    gold_number, given_number = read_number(expected.value), read_number(found.value)
    if gold_number is None or given_number is None or expected.has_unit == found.has_unit:
        return False
    in_golds_terms = given_number * 100 if expected.is_percentage else given_number / 100
    is_share = expected.is_percentage or found.is_percentage
    return is_share and is_near(gold_number, in_golds_terms, rounding_margin(expected.value), tolerance)


def _as_latex(value: str) -> str:
    """Spell out what math-verify would misread: 1e-7 as a product, and the list 2 3 as a sum."""
    number = read_number(value)
    if number is not None:
        return str(number)
    return value.replace(" ", ", ") if re.fullmatch(r"[\d. ]+", value) else value
