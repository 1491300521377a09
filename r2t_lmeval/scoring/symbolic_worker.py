"""The child process behind `symbolic.py`: one JSON request per line in, one JSON reply per line out."""

import json
import logging
import random
import re
import signal
import sys
import warnings
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache

import sympy
import sympy.physics.units  # `simplify` imports this on first use, and the import needs the real `parse_expr`.
from sympy.core.relational import Relational
from sympy.parsing import sympy_parser

MEMORY_LIMIT = 2 << 30
DIGITS = 30
MOST_BITS = 3000  # Of a number that is sent back as text.

SYMBOL = r"(?:\\[a-zA-Z]++|[a-zA-Z])(?:_\{\w+\})?"
DIFFERENTIAL = r"\{ ?(?:d|\\partial)(?:\^\{?\d\}?)? ?" + SYMBOL + r"(?:\^\{?\d\}?)?\}"
BAR = r" ?(?:\||\\r?vert|\\mid) ?_"
PRIMES = r"'+(?:_\{\w+\})?(?:\(-?\w+\))?"  # With an argument, or f'(0) would be a product, and zero.
# What must be a variable of its own. The parser drops primes and what follows an evaluation bar, takes dy/dx for 0,
# both gammas for Euler's constant, the current I for the imaginary unit, gcd(m, n) for 1, the fractional part {x}
# for x, and a cross product for one that commutes. Other commands are skipped.
MISREAD = re.compile(
    rf"((?:\\frac{DIFFERENTIAL * 2}|{SYMBOL}(?:{PRIMES}|(?={BAR})))(?:{BAR}\{{[^{{}}]*\}})?"
    r"|\\[gG]amma(?:_\{\w+\})?(?![_(])|I(?!_)|\\(?:gcd|lcm) ?\((?=[^()]*[a-zA-Z])(?:[^()]|\([^()]*\))*\)"
    rf"|\\\{{{SYMBOL}\\\}}|(?:\\(?:vec|hat) ?\{{{SYMBOL}\}}|\\nabla) ?\\times)|\\[a-zA-Z]+"
)
# The parser would drop the power in (1+r)^T as a transpose.
POWER_T = re.compile(r"(?<!matrix\})\^ ?(?:T|\{ ?T ?\})")
# It adds neighbouring numbers as if they were a mixed one, so that 2(3) is 5. A sum, such as 3+0, it multiplies.
NUMERIC_FACTOR = re.compile(
    r"(?<=[\d)]) ?\( ?(?:[\d./]+|\\frac\{\d+\}\{\d+\}) ?\)"
    r"|\\[dt]?binom ?(?:\{\d+\}|\d) ?(?:\{\d+\}|\d)|\{\d+ ?\\choose ?\d+\}"
)

type Parsed = sympy.Basic | sympy.MatrixBase


def read_numeral(text: str, *_arguments: object, **_options: object) -> sympy.Rational:
    """Stand in for SymPy's `parse_expr`, which is built on `eval` and is handed every numeral in the LaTeX.

    Decimals become exact too. As floats, math-verify would round them to six places, and all small ones would be equal.
    """
    return sympy.Rational(Fraction(text))


@lru_cache(maxsize=256)
def parse(text: str) -> Parsed:
    """Call math-verify's parser directly, since `math_verify.parse` always drops the case of variables."""
    # Only now, so that it binds `read_numeral`.
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy

    text = NUMERIC_FACTOR.sub(r"(\g<0>+0)", POWER_T.sub("^{(T)}", MISREAD.sub(as_variable, text)))
    if re.search(rf"[)}}\]]'|{BAR}", text):
        raise ValueError("A prime or an evaluation bar would be dropped.")
    if re.search(r"\\(?:sum|prod) ?_\{(\w) ?=.*_\{\1", text):
        raise ValueError("A term with an index would be taken for a constant.")
    # Its own removal of units would turn the product 2m into 2.
    normalization = NormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none", equations=False
    )
    parsed = latex2sympy(
        text,
        is_real=True,
        normalization_config=normalization,
        conversion_config=ConversionConfig(lowercase_symbols=False),
    )
    if parsed.has(sympy.Derivative):
        raise ValueError("An unknown function would be taken for a constant.")
    return with_imaginary_unit(parsed)


def as_variable(found: re.Match[str]) -> str:
    name = re.sub("[{} ]", "", found[1] or "")
    return f"\\variable{{v{name.encode().hex()}}}" if name else found[0]


def with_imaginary_unit(parsed: Parsed) -> Parsed:
    letters = [symbol for symbol in parsed.free_symbols if symbol.name == "i"]
    if not letters or parsed.has(sympy.Interval) or is_inequality(parsed):
        return parsed  # Only a real variable can be ordered.
    if isinstance(parsed, sympy.Eq):
        return sympy.Eq(*(side.subs(letters[0], sympy.I) for side in parsed.args), evaluate=False)
    return parsed.subs(letters[0], sympy.I)


def equal(gold: str, given: str) -> bool:
    import math_verify

    expected, found = parse(gold), parse(given)
    if any(isinstance(side, sympy.Eq) and is_matrix(side.rhs) for side in (expected, found)):
        if len({str(side.lhs) for side in (expected, found) if isinstance(side, sympy.Eq)}) > 1:
            return False
        expected, found = (side.rhs if isinstance(side, sympy.Eq) else side for side in (expected, found))
    if isinstance(expected, Relational) and isinstance(found, Relational) and is_multiple(expected, found):
        return True
    if isinstance(expected, sympy.Eq) and isinstance(found, sympy.Eq) and not expected.free_symbols:
        # Having nothing to solve for, math-verify would find f(2) = 3 and f(3) = 3 equal.
        return all(map(equal, gold.split("="), given.split("="), strict=True))
    if is_matrix(expected) or is_matrix(found):
        expected, found = coordinates(expected), coordinates(found)
    elif is_inequality(expected) or is_inequality(found):
        with suppress(NotImplementedError):  # Several variables.
            if not (is_inequality(expected) and is_inequality(found)) or expected.free_symbols == found.free_symbols:
                expected, found = solution_set(expected, gold), solution_set(found, given)
    if isinstance(expected, sympy.Expr) and isinstance(found, sympy.Expr):
        if expected.is_Symbol or found.is_Symbol:  # math-verify would compare the names, in lower case.
            return bool(sympy.simplify(expected - found) == 0)
        if differ_in_value(expected, found):
            return False
    return math_verify.verify(expected, found, timeout_seconds=None) and not differ_in_scale(expected, found)


def is_matrix(parsed: Parsed) -> bool:
    return isinstance(parsed, sympy.MatrixBase | sympy.MatrixExpr)


def is_inequality(parsed: Parsed) -> bool:
    if isinstance(parsed, sympy.And | sympy.FiniteSet):
        return all(is_inequality(member) for member in parsed.args)
    return isinstance(parsed, Relational) and not isinstance(parsed, sympy.Eq)


def solution_set(parsed: Parsed, text: str) -> Parsed:
    """Return the set that inequalities in one variable, or `x \\in S`, describe."""
    if isinstance(parsed, sympy.Eq) and isinstance(parsed.rhs, sympy.Set):
        return parsed.rhs
    if not is_inequality(parsed):
        return parsed
    if len(parsed.free_symbols) != 1:
        raise NotImplementedError
    if isinstance(parsed, Relational):
        return parsed.func(parsed.lhs.doit(), parsed.rhs.doit()).as_set()
    parts = [solution_set(member, text) for member in parsed.args]
    common = sympy.Intersection(*parts)
    # The parser reads "and", "or" and a comma alike.
    are_alternatives = isinstance(parsed, sympy.FiniteSet) and (re.search(r"\bor\b", text) or common.is_empty)
    return sympy.Union(*parts) if are_alternatives else common


def coordinates(parsed: Parsed) -> Parsed:
    """Return a row or column vector as a tuple. The parser takes the pair (1, 2) for an interval."""
    if isinstance(parsed, sympy.Interval) and parsed.left_open == parsed.right_open:
        return sympy.Tuple(parsed.start, parsed.end)
    if not is_matrix(parsed):
        return parsed
    matrix = sympy.Matrix(parsed)  # Multiplies a common factor out.
    return sympy.Tuple(*matrix) if 1 in matrix.shape else matrix


def is_multiple(expected: Relational, found: Relational) -> bool:
    """Tell whether one equation is the other times a constant, or one inequality the other times a positive one."""
    if not all(isinstance(side, sympy.Expr) for side in expected.args + found.args) or not expected.free_symbols:
        return False
    ratio = sympy.cancel(((found.lhs - found.rhs) / (expected.lhs - expected.rhs)).doit())
    if not (ratio.is_number and ratio.is_finite and ratio != 0):
        return False
    return bool(found.rel_op == (expected if ratio.is_positive else expected.reversed).rel_op)


def differ_in_value(expected: sympy.Expr, found: sympy.Expr) -> bool:
    """Tell most wrong answers by their value at one point, which is far quicker than failing to simplify."""
    variables = expected.free_symbols | found.free_symbols
    point = {each: 1 + sympy.Rational(random.Random(each.name).randrange(1, 997), 997) for each in variables}
    with suppress(TypeError, ValueError, AttributeError):
        first, second = (side.evalf(DIGITS, subs=point) for side in (expected, found))
        if first.is_finite and second.is_finite and first.is_number and second.is_number:
            return bool(abs(first - second) > 1e-9 * (1 + abs(first)))
    return False


def differ_in_scale(expected: Parsed, found: Parsed) -> bool:
    """Tell apart numbers such as 2^-99 and 2^-100, whose difference math-verify takes for zero."""
    if all(isinstance(side, sympy.Tuple | sympy.Interval) for side in (expected, found)):
        return any(map(differ_in_scale, expected.args, found.args, strict=False))
    sizes = [value.rhs if isinstance(value, sympy.Eq) else value for value in (expected, found)]
    if not all(isinstance(size, sympy.Expr) and size.is_number for size in sizes):
        return False
    if (difference := (sizes[0] - sizes[1]).doit()).is_Rational:
        return bool(difference != 0)
    first, second = (sympy.N(size, DIGITS, chop=False) for size in sizes)
    return bool(first.is_finite and first != 0 and abs(second / first - 1).evalf() > 1e-20)


def real_value(text: str) -> str | None:
    """Raises, or returns None, for anything but a real number."""
    value = parse(text).doit()
    if not value.is_Rational:
        value = value.evalf(DIGITS)
    if not (value.is_Rational or value.is_Float) or (value != 0 and abs(sympy.log(abs(value), 2).evalf()) > MOST_BITS):
        return None
    return str(value)


def serve() -> None:
    sympy_parser.parse_expr = read_numeral
    logging.disable()
    warnings.simplefilter("ignore")
    replies, sys.stdout = sys.stdout, sys.stderr
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # A lower limit is already in force.
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))
    for request in sys.stdin:
        operation, expressions, cpu_seconds = json.loads(request)
        if sys.platform != "win32":
            # With no handler, the signal ends the process even in the middle of one huge multiplication.
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            reply = real_value(*expressions) if operation == "real_value" else equal(*expressions)
        except Exception:  # The parser raises plain `Exception` on text that is not mathematics.
            reply = None
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve()
