"""Reads plain numbers exactly. Most answers are such, and need no parser."""

import re
from fractions import Fraction

_DECIMAL = r"[-+]?\d+(?:\.\d*)?"
_SCIENTIFIC = re.compile(rf"({_DECIMAL})(?:[eE]([-+]?\d{{1,3}})|\\(?:times|cdot)10\^\{{([-+]?\d{{1,3}})\}})?")
_QUOTIENT = re.compile(rf"({_DECIMAL})/({_DECIMAL})|\\frac\{{({_DECIMAL})\}}\{{({_DECIMAL})\}}")
_MIXED = re.compile(r"(\d+)\\frac\{(\d+)\}\{(0*[1-9]\d*)\}")
_REPEATING = re.compile(r"(\d+)\.(\d*)\\(?:overline|bar)\{(\d+)\}")
_FLOAT_DIGITS = 15  # a decimal this long was printed from a float, and its last digits are noise


def read_number(text: str) -> Fraction | None:
    """`text` is squeezed."""
    if match := _SCIENTIFIC.fullmatch(text):
        return Fraction(match[1]) * Fraction(10) ** int(match[2] or match[3] or 0)
    sign, text = (-1, text[1:]) if text.startswith("-") else (1, text)
    if match := _QUOTIENT.fullmatch(text):
        top, bottom = (Fraction(part) for part in match.groups() if part)
        return sign * top / bottom if bottom else None
    if match := _MIXED.fullmatch(text):
        return sign * (int(match[1]) + Fraction(int(match[2]), int(match[3])))
    if match := _REPEATING.fullmatch(text):
        whole, fixed, cycle = match.groups()
        return sign * (int(whole + fixed) + Fraction(int(cycle), 10 ** len(cycle) - 1)) / 10 ** len(fixed)
    return None


def is_endless(value: Fraction) -> bool:
    """Whether no decimal can write it exactly."""
    return pow(10, value.denominator.bit_length(), value.denominator) != 0


def rounding_of(text: str) -> Fraction:
    """How far an endless value may lie from the decimal `text`: 0 unless it has six places or more."""
    match = re.fullmatch(r"[-+]?(\d+)\.(\d{6,})", text)
    if not match or len((match[1] + match[2]).lstrip("0")) < 4:
        return Fraction(0)
    return max(Fraction(1, 2 * 10 ** len(match[2])), float_noise(text))


def float_noise(text: str) -> Fraction:
    """How far any value may lie from a gold such as 0.30000000000000004."""
    match = re.fullmatch(r"[-+]?(\d+)\.(\d{6,})", text)
    digits = len((match[1] + match[2]).strip("0")) if match else 0
    return abs(Fraction(text)) / 10**_FLOAT_DIGITS if _FLOAT_DIGITS <= digits <= 17 else Fraction(0)
