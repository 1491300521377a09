"""Splitting a short answer into its value and what the value is measured in."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from r2t_lmeval.scoring.notation import UPRIGHT, plain_text, read_number, without_markup

LONGEST_UNIT = 120

# Each unit's symbol, then its other spellings. The SI units take prefixes.
_SI_UNITS = (
    "m meter metre; g gram; s sec second; L l liter litre; N newton; J joule; W watt; V volt; A amp ampere; K kelvin; "
    "Pa pascal; Hz hertz; Ω ohm; C coulomb; F farad; H henry; T tesla; S siemens; Wb weber; mol mole; M molar; "
    "eV electronvolt; cal calorie; Wh; pc parsec; B byte; Bq; Gy; Sv; bar; rad radian"
)
_OTHER_UNITS = (
    "in inch; ft foot feet; yd yard; mi mile; lb pound; oz ounce; gal gallon; qt quart; pt pint; ton tonne; acre; "
    "ha hectare; min minute; h hr hour; day; week wk; month; yr year; ° deg; °C celsius; °F fahrenheit; %; atm; torr; "
    "mmHg; psi; dB decibel; rpm; ppm; amu; AU; ly; erg; dyn dyne; gauss; Å angstrom; arcsec; hp; cc; bit; cent; "
    "dollar usd; euro eur; yen; yuan; am; pm; c"
)
_PREFIXES = "T tera; G giga; M mega; k kilo; h hecto; d deci; c centi; m milli; μ micro; n nano; p pico; f femto"
_COMPOUNDS = {"mph": "mi/h", "kph": "km/h", "kmph": "km/h", "Nm": "N m"}
_POWER_WORDS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWER_SUFFIXES = {"squared": 2, "cubed": 3}
_BASE_NAMES = "two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_BASES = {name: str(base) for base, name in enumerate(_BASE_NAMES.split(), start=2)}

_UPRIGHT_START = r"\\(?:text|textrm|textnormal|mathrm|mbox) ?\{"
_UNIT_START = re.compile(
    rf"(?:(?<=[\d}})\]])|(?<=\\pi))(?=(?: ?(?:[%°]|\\(?:Omega|mu|AA)\b|(?:\\frac\{{)?{_UPRIGHT_START}))"
    r"|(?:cm|mm|km|kg|m[lL])\b| [a-zA-Z][a-zA-Z/]"
    r"|(?:(?<=\.\d)|(?<=\.\d\d)) [a-zA-Z]| ?[^\W\dA-Za-z_\u0370-\u03ff])"
)
_UNIT_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\^ ?\{ ?(-?\d) ?\}", r"^\1"),
        (r"\\frac\{([^{}]*)\}\{([^{}]*)\}", r"\1/\2"),
        (r"\\Omega", "Ω"),
        (r"\\AA", "Å"),
        (r"\\mu *", "μ"),
        (r"\b([ap])\.m\b", r"\1m"),
        (r"\\cdot|[{}().*]|(?<!\^)-", " "),
        (r"° *([CF])\b", r"°\1"),
        (r"(?i)° *(?=celsius|fahrenheit|kelvin)", ""),
        (r"\bper\b", "/"),
    ]
]
_UNIT_TOKEN = re.compile(r" *(?:(?P<over>/)|(?P<word>%|°[CF]?|[^\W\d_]+(?:'s)?) *(?:\^(?P<power>-?\d))?)")
_PLURAL = re.compile(
    r"(?=\w{4})[a-z]*[aeiouy][a-z]*(?<![su])s|people|children|\w*men|teeth|mice|geese|sheep|\w*fish|deer|dice|[^\x00-\u03ff]+"
)
# Words after a number that change its value, hedge it or say something about it.
_NOT_A_UNIT = re.compile(
    r"(?:pi|sqrt|sin|cos|tan|log|ln|dozen|hundred|thousand|[a-z]+illion|lakh|crore|factorial|half|halves|third|fourth"
    r"|fifth|sixth|seventh|eighth|ninth|tenth|hundredth|thousandth|plus|minus|or|and|not|no|never|nor|but|if|unless"
    r"|when|than|least|most|is|are|was|were|be|has|have|does|would|could|cannot|too|maybe|perhaps|possibly|otherwise"
    r"|wrong|incorrect|invalid|impossible|false|fail|exceed|violate|contradict|seem|give|yield|onward)s?"
    r"|.*[万亿千百或不].*"
)
# What may follow the unit or the things counted. After any other word, "works" or "lies" was a verb.
_AFTER_A_UNIT = re.compile(
    r"of|in|an?|each|every|for|total|left|old|long|tall|high|wide|deep|away|apart|ago|later|more|less"
    r"|(?:north|south|east|west|up|down|for|back)\w*|(?:counter)?clockwise"
)
_REMARK = re.compile(r"only|in (?:total|all)|total|exact(?:ly)?|approx(?:imately)?|unique(?: solution)?")
_VARIABLE = re.compile(r"(?<![\\a-zA-Z\d])[a-zA-Z](?![a-zA-Z])(?!.*(?:=|\\approx))")
_IN_BASE = re.compile(
    r"\(?(?P<digits>-?\d[\dA-F.]*|[A-F]+\d[\dA-F]*)\)? ?"
    r"(?:_ ?\{? ?\(?(?:base )?|\(?(?:in )?base[ -])(?P<base>\w+)[ )}]*"
)
_MODULO = re.compile(r"(?P<value>.*?(?P<residue>\d+)) ?\(? ?(?:\\[pb]?mod|mod(?:ulo)?) ?\{?(?P<modulus>\d+)[ })]*")


@dataclass(frozen=True)
class Quantity:
    value: str
    measure: frozenset[tuple[str, int]] = frozenset()  # Units and their powers, or a base or modulus.
    nouns: frozenset[str] = frozenset()  # What is counted, as in "5 apples".

    @property
    def has_unit(self) -> bool:
        return bool(self.measure or self.nouns)

    @property
    def is_percentage(self) -> bool:
        return self.measure == {("%", 1)}

    def unit_conflicts_with(self, other: Quantity) -> bool:
        """A unit that is left out conflicts with none."""
        if not self.has_unit or not other.has_unit:
            return False
        if self.measure and other.measure:
            return self.measure != other.measure
        return not self.nouns & other.nouns


def _spellings(table: str) -> dict[str, str]:
    entries = [entry.split() for entry in table.split(";")]
    return {spelling: entry[0] for entry in entries for spelling in entry}


_SYMBOL_OF = {
    prefix + name: prefix_symbol + symbol
    for prefix, prefix_symbol in (_spellings(_PREFIXES) | {"": ""}).items()
    for name, symbol in _spellings(_SI_UNITS).items()
} | _spellings(_OTHER_UNITS)


@lru_cache(maxsize=4096)
def read_quantity(answer: str) -> Quantity:
    plain = plain_text(answer)
    if (numeral := _IN_BASE.fullmatch(plain)) and (numeral["base"].isdecimal() or numeral["base"] in _BASES):
        return Quantity(numeral["digits"], frozenset({("base", int(_BASES.get(numeral["base"], numeral["base"])))}))
    if (found := _MODULO.fullmatch(plain)) and int(found["residue"]) < int(found["modulus"]):
        return Quantity(found["value"].replace(r"\equiv", "="), frozenset({("modulus", int(found["modulus"]))}))
    text = without_markup(answer)
    if whole := UPRIGHT.fullmatch(text):
        text = whole[1]
    for start in _UNIT_START.finditer(text, max(0, len(text) - LONGEST_UNIT)):
        value = plain_text(text[: start.start()])
        may_be_product = _VARIABLE.search(value) and not UPRIGHT.match(text[start.start() :].lstrip())
        if not value or value.count("{") != value.count("}") or may_be_product:
            continue
        if quantity := _with_unit(value, text[start.start() :]):
            return quantity
    return Quantity(plain)


def is_number(answer: str) -> bool:
    """Tell whether an answer is a plain number, with or without a unit."""
    return read_number(read_quantity(answer).value) is not None


def unit_symbol(word: str) -> str | None:
    """Return the symbol of a unit of measure, however it is spelt. Case counts in symbols: mV is not MV."""
    if word in _SYMBOL_OF or len(word) == 1:
        return _SYMBOL_OF.get(word)
    name = word.lower()
    singulars = [name.removesuffix("s"), name.removesuffix("es")] if len(name) > 2 else []
    return next((_SYMBOL_OF[each] for each in [name, *singulars] if len(each) > 1 and each in _SYMBOL_OF), None)


def changes_a_number(word: str) -> bool:
    """Tell whether a number that is followed by `word` no longer stands for itself."""
    return bool(_NOT_A_UNIT.fullmatch(word.lower()))


def _with_unit(value: str, suffix: str) -> Quantity | None:
    """Return the quantity if `suffix` names a unit of measure or things that are counted, and says nothing else."""
    words = _words_and_powers(suffix)
    names = [word.lower() for word, _ in words]
    if _REMARK.fullmatch(" ".join(names)):
        return Quantity(value)
    if any(changes_a_number(name) for name in names):
        return None
    symbols = [unit_symbol(word) for word, _ in words]
    if "in" in names[:-1] and not symbols[names.index("in") + 1]:
        symbols[names.index("in")] = None  # The word, and not inches.
    is_head = [
        bool(symbol or _PLURAL.fullmatch(name) or (value == "1" and len(name) > 2))
        for name, symbol in zip(names, symbols, strict=True)
    ]
    if not any(is_head) or symbols == ["c"]:
        return None
    after_head = [position for position in range(is_head.index(True), len(words)) if not is_head[position]]
    if after_head and words[after_head[0]][1] > 0 and not _AFTER_A_UNIT.fullmatch(names[after_head[0]]):
        return None
    others = {name for name, symbol in zip(names, symbols, strict=True) if not symbol}
    if any(re.fullmatch("[b-z]", name) for name in others):  # A variable.
        return None
    measure: Counter[str] = Counter()
    for symbol, (_, power) in zip(symbols, words, strict=True):
        if symbol:
            measure[symbol] += power
    return Quantity(value, frozenset(measure.items()), frozenset(name.removesuffix("s") for name in others) - {"unit"})


def _words_and_powers(suffix: str) -> list[tuple[str, int]]:
    """Read `m/s^2`, `m\\,s^{-2}` and "m per s squared" alike. Empty if the text holds anything but words and powers."""
    text = UPRIGHT.sub(r"\1", suffix)
    for pattern, replacement in _UNIT_REWRITES:
        text = pattern.sub(replacement, text)
    text = " ".join(_COMPOUNDS.get(word, word) for word in text.split())
    if _UNIT_TOKEN.sub("", text):
        return []
    words: list[tuple[str, int]] = []
    sign = next_power = 1
    for token in _UNIT_TOKEN.finditer(text):
        word = token["word"]
        if token["over"]:
            sign = -1
        elif word in _POWER_WORDS:
            next_power = _POWER_WORDS[word]
        elif word in _POWER_SUFFIXES and words:
            last_word, last_power = words.pop()
            words.append((last_word, last_power * _POWER_SUFFIXES[word]))
        else:
            words.append((word, sign * next_power * int(token["power"] or 1)))
            next_power = 1
    return words
