"""Compares two expressions, relations or sets, with math-verify's parser and comparison.

Its parser drops or misreads some notation without complaint, so that is rewritten first; its comparison
rounds, so numbers are compared here.
"""

import functools
import itertools
import logging
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from math_verify import verify
from math_verify.grader import should_treat_as_complex

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeout is off

_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"(\d+)\.(\d+)", lambda number: rf"(\frac{{{number[1]}{number[2]}}}{{1{'0' * len(number[2])}}})"),
    (r"(\d+) ?\^\\circ", r"(\\frac{\1\\pi}{180})"),  # it reads sin 30° as sin 30
    (r"(?<![_^\d])(\d+) ?\\frac\{(\d+)\}\{(\d+)\}", r"(\1+\\frac{\2}{\3})"),
    (r"\^ ?\{? ?(?:T|\\top)\b ?\}?", r"^{\\tau}"),  # it drops a transpose
    (r"\\gamma(?![a-zA-Z(])", r"g_{amma}"),  # it knows γ only as a function
    (r"(?<![a-zA-Z\\])I(?![a-zA-Z])", r"J_{identity}"),  # it reads I as i
]
# It would drop a base, a prime or an approximation, and read !! as two factorials and \pmod as ± o·d.
_MISREAD = re.compile(r"(?<![a-zA-Z\d])\d+ ?_|['\"]|\\approx|!!|\\pmod|\d \d|\\text|\d:\d\d(?!\d)")
_OPERATIONS = {
    "integral": r"\\(?:i+nt|oint)(?![a-z])|[∫∮]",
    "sum": r"\\(?:sum|prod)|[∑∏]",
    "limit": r"lim(?![a-z])",
    "derivative": r"\\partial|\\frac ?\{ ?d[^{}]*(?:\{\d\}[^{}]*)?\} ?\{ ?d ?\\?[a-z]|\bd/d[a-z]",
    "matrix": r"\b(?:det|tr|trace|rank|norm)\b|\\begin\{[vV]matrix|\| ?\\begin",
    "extreme": r"\b(?:max|min|sup|inf)(?= ?[_({\\])",
    "divisor": r"\b(?:gcd|lcm)\b",
    "rounding": r"\\l(?:floor|ceil)|[⌊⌈]",
    "remainder": r"\\b?mod\b",
}
_OPERATION = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _OPERATIONS.items()))
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_DIGITS = 120
_PROBES = (sympy.Rational(37, 29), sympy.Rational(13, 47))


class _Parser(_Latex2Sympy):
    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> Any:
        """The original takes any two adjacent numbers for a mixed fraction, so that 2(3) is 5."""
        if i + 1 < len(arr) and isinstance(first := self.convert_postfix(arr[i]), sympy.Integer):
            return self.mul_flat(first, self.convert_postfix_list(arr, i + 1))
        return super().convert_postfix_list(arr, i)


def operations(text: str) -> set[str | None]:
    """The kinds of operation, such as sums and limits, that this expression leaves undone."""
    return {match.lastgroup for match in _OPERATION.finditer(text)}


def same_math(gold: str, answer: str) -> bool:
    """Both are cleaned LaTeX. What cannot be parsed equals nothing."""
    if operations(answer) - operations(gold):
        return False
    is_real = not should_treat_as_complex(f"{gold} {answer}")
    left, right = _parse(gold, is_real), _parse(answer, is_real)
    if left is None or right is None:
        return False
    try:
        return _same(left, right)
    except MemoryError:
        raise
    except Exception:  # SymPy raises all kinds on nonsense, such as a set plus one: a wrong answer
        return False


def endless_value(text: str) -> Fraction | None:
    """Many digits of a real constant, unless a decimal could write it exactly."""
    expression = _parse(text, True)
    if not isinstance(expression, sympy.Expr) or expression.free_symbols:
        return None
    try:
        digits = Fraction(str(expression.doit().evalf(60)))
    except (ValueError, TypeError):  # complex or infinite
        return None
    return digits if (digits * 10**30).denominator > 1 else None


@functools.lru_cache(maxsize=1024)  # a group's responses share their gold, and often their answer
def _parse(text: str, is_real: bool) -> Any:
    if _MISREAD.search(text):
        return None
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    try:
        return _Parser(None, is_real or None, False, config=_CONVERSION).parse(text)
    except MemoryError:
        raise
    except Exception:  # it raises a bare Exception for bad syntax
        return None


def _same(gold: Any, answer: Any) -> bool:
    if len(gold.free_symbols) <= 1 and _is_solved(gold) and not _is_solved(answer):
        return False
    if isinstance(gold, sympy.Expr) and isinstance(answer, sympy.Expr):
        return _same_expression(gold, answer)
    if isinstance(gold, sympy.Eq) and isinstance(answer, sympy.Eq):
        return _same_equation(gold, answer)
    # math-verify would take the 5 of x + y = 5, or of {5} ∪ ∅, for the number.
    if any(isinstance(side, sympy.Expr | sympy.Eq) for side in (gold, answer)):
        return False
    if not any(isinstance(side, sympy.Set) for side in (gold, answer)):
        if gold.free_symbols != answer.free_symbols:
            return False
        if len(gold.free_symbols) == 1 and _as_set(gold) is not None:
            return bool(_as_set(gold) == _as_set(answer))
    return bool(verify(gold, answer, allow_set_relation_comp=True, timeout_seconds=None))


def _is_solved(expression: Any) -> bool:
    """Whether each of its relations has the variable alone on one side: x < 2 or |x| < 2, but not x² < 4."""

    def isolated(side: Any, other: Any) -> bool:
        variable = side.args[0] if isinstance(side, sympy.Abs) else side
        return isinstance(variable, sympy.Symbol) and not other.has(variable)

    relations = expression.atoms(sympy.Rel)
    return all(isolated(each.lhs, each.rhs) or isolated(each.rhs, each.lhs) for each in relations)


def _as_set(relation: Any) -> Any:
    try:
        return relation.doit().as_set()
    except (NotImplementedError, TypeError, ValueError):
        return None


def _same_equation(gold: Any, answer: Any) -> bool:
    left, right = (_evaluated(side.lhs - side.rhs) for side in (gold, answer))
    if left.is_number or right.is_number:  # an identity says nothing of any variable
        return False
    ratio = sympy.simplify(left / right)
    return bool(ratio.is_number and ratio.is_finite and ratio != 0)


def _same_expression(gold: Any, answer: Any) -> bool:
    gold, answer = _evaluated(gold), _evaluated(answer)
    if gold.has(sympy.nan, sympy.zoo) or answer.has(sympy.nan, sympy.zoo):
        return False
    if gold == answer:
        return True
    difference = gold - answer
    if difference.is_Rational:
        return bool(difference == 0)
    symbols = sorted(gold.free_symbols | answer.free_symbols, key=str)
    for probe in _PROBES if symbols else _PROBES[:1]:
        point = {symbol: probe + sympy.Rational(place, 7) for place, symbol in enumerate(symbols)}
        left, right = (side.evalf(_DIGITS, subs=point) for side in (gold, answer))
        if not all(side.is_number and side.is_finite and side != 0 for side in (left, right)):
            return bool(sympy.simplify(difference) == 0)
        if abs(left - right) > abs(left) / 10 ** (_DIGITS - 20):
            return False
    # Positive points cannot tell x from |x|.
    return not symbols or bool(sympy.simplify(difference) == 0) or _same_where_real(gold, answer, symbols)


def _same_where_real(gold: Any, answer: Any, symbols: list[Any]) -> bool:
    """√(ab) is √a √b wherever no root is of a negative number."""
    difference = gold - answer
    powers = gold.atoms(sympy.Pow) | answer.atoms(sympy.Pow)
    radicands = [power.base for power in powers if power.exp.is_Rational and not power.exp.is_Integer]
    if not radicands or len(symbols) > 5 or sympy.simplify(sympy.posify(difference)[0]) != 0:
        return False
    for signs in itertools.product((1, -1), repeat=len(symbols)):
        point = {symbol: signs[at] * (_PROBES[0] + at) for at, symbol in enumerate(symbols)}
        real = all(radicand.evalf(subs=point).is_nonnegative for radicand in radicands)
        if real and abs(difference.evalf(_DIGITS, subs=point)) > 1e-50:
            return False
    return True


def _evaluated(expression: Any) -> Any:
    imaginary = {symbol: sympy.I for symbol in expression.free_symbols if str(symbol) == "i"}
    return expression.doit().xreplace(imaginary)
