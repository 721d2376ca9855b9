"""Decides whether an answer equals the gold, by their shape first and then part by part."""

import re
from collections.abc import Sequence

from pepo_rl.rewards.math.choices import split_choice
from pepo_rl.rewards.math.notation import clean, plain, split, squeezed, unbracket, without_thousands
from pepo_rl.rewards.math.numerals import float_noise, is_endless, read_number, rounding_of
from pepo_rl.rewards.math.symbolic import endless_value, operations, same_math
from pepo_rl.rewards.math.units import Unit, split_unit

_OR = r"(?:\\text\{ ?or ?\}|\bor\b)"
_AND = r"(?:\\text\{ ?,? ?and ?\}|\band\b)"
_COMMA = rf"[,;] ?(?:{_AND}|{_OR})?|{_AND}|{_OR}"
_NAME = re.compile(  # x, f(x), P(X > 1), (x, y), an angle, a length or a limit; but not sin x
    r"(?!\\(?:sin|cos|tan|cot|sec|csc|ln|log))\\?[a-zA-Z]+(?:_\{[^{}]*\})?'*(?:\([^()]+\))?"
    r"|\([a-z](?:,[a-z])+\)|m\\angle[A-Z]+|\|[A-Z]+\||\\(?:lim|int|sum).+"
)
_RELATION = re.compile(r"[<>]|\\(?:le|ge|ne)(?![a-zA-Z])")
_MATRIX = re.compile(r"[(\[]?\\begin\{([pb]?matrix|array)\}(?:\{[lcr ]+\})?(.*)\\end\{\1\}[)\]]?")
_LETTERS = re.compile(r"[a-zA-Z]{3,}|(?=.*[A-Z])(?:[a-zA-Z](?:\d+|_\{\d+\})?){2,}|[A-Z](?:-[A-Z]){2,}")
_CLOCK = re.compile(r"\d\d?(?::[0-5]\d)+")
_IN_A_BASE = re.compile(r"^(\d+)_\{\d+\}$")
_SYNONYMS = {"true": "yes", "false": "no"}
_SET = r"\{\}"


def equivalent(gold: str, answer: str) -> bool:
    gold, answer = without_thousands(clean(gold)), clean(answer)
    if len(_items(gold)[1]) == 1:  # against a list, 100,200 is a list too
        answer = without_thousands(answer)
    return bool(answer) and _same(gold, answer)


def _same(gold: str, answer: str) -> bool:
    if squeezed(gold) == squeezed(answer):
        return True
    (letter, gold_text), (other, text) = split_choice(gold), split_choice(answer)
    if letter and other:
        return letter == other
    if gold_text or text:
        return _same(without_thousands(gold_text or gold), without_thousands(text or answer))
    if _is_words(gold):
        return _words(gold) == _words(answer)
    if _LETTERS.fullmatch(squeezed(gold)) and _LETTERS.fullmatch(squeezed(answer)):
        return _letters(gold) == _letters(answer)
    if _rows(gold) or _rows(answer):
        return _same_matrix(named(gold)[1], named(answer)[1])
    if _is_collection(gold) or _is_collection(answer):
        return _same_collection(gold, answer)
    (gold_name, gold_value), (name, value) = named(gold), named(answer)
    if gold_name == name == "":
        return _same_quantity(gold_value, value)
    if gold_name == name or (not gold_name and "=" not in gold) or (not name and "=" not in answer):
        return _same(gold_value, value)
    return same_math(plain(gold), plain(answer))


def _letters(text: str) -> str:
    """A name, a formula or a sequence is no product: ClNa is not NaCl. Only a word may change its case."""
    letters = re.sub(r"[_{}]", "", squeezed(text))
    is_word = re.fullmatch(r"[A-Z]?[a-z]{2,}", letters) and re.search("(?i)[aeiou]", letters)
    return letters.lower() if is_word else letters


def _is_words(text: str) -> bool:
    """Words are not products of letters: "no" is not "on"."""
    words = plain(text)
    if not re.fullmatch(r"[a-zA-Z][a-zA-Z' -]+", words) or re.search(r"\b(?:and|or)\b", words):
        return False
    typeset = bool(re.fullmatch(r"\\text\{[^{}]*\}", text))
    spoken = bool(re.search("[a-zA-Z]{4}", words) and re.search("[aeiou]", words) and "abc" not in words)
    return typeset or spoken or words.lower() in ("yes", "no", "odd", "true", "false")


def _words(text: str) -> str:
    words = plain(text).removesuffix(".").strip().casefold()
    return _SYNONYMS.get(words, words)


def named(text: str, checked: bool = True) -> tuple[str, str]:
    """The name and the value of x = 5, x ∈ [0, 1] or x = 10/2 = 5, and no name for anything else."""
    exact, *rounded = split(text, r"\\approx")
    if len(rounded) == 1 and read_number(squeezed(split_unit(rounded[0])[0])) is not None:
        text = f"{exact} = {rounded[0]}" if _NAME.fullmatch(squeezed(exact)) else exact
    first, *rest = split(text, r"=|\\in(?![a-zA-Z])")
    if not rest:
        return "", text
    name, values = (squeezed(first), rest) if _NAME.fullmatch(squeezed(first)) else ("", [first, *rest])
    # A chain counts only if it is true, or 3 = 5 would offer both. An integral in it only names the value.
    steps = (value for value in values[:-1] if checked and not operations(value) - operations(values[-1]))
    if all(_same_quantity(value, values[-1]) for value in steps):
        return name, values[-1]
    return "", text


def _same_quantity(gold: str, answer: str) -> bool:
    (gold, gold_unit), (answer, unit) = split_unit(gold), split_unit(answer)
    if not gold_unit.agrees_with(unit):
        angles = {gold_unit, unit} == {Unit(("deg",)), Unit(("rad",))}
        return angles and _same_scaled(gold, gold_unit, answer, unit)
    share = unit.measures == ("percent",) and not gold_unit.measures and read_number(squeezed(gold))
    if share and abs(share) < 1:
        return _same_scaled(gold, gold_unit, answer, unit)  # a gold of 0.25 is a share, and not 0.25%
    return _same_value(gold, answer) or _same_scaled(gold, gold_unit, answer, unit)


def _same_scaled(gold: str, gold_unit: Unit, answer: str, unit: Unit) -> bool:
    """25% is also 0.25, and 90° is also π/2."""

    def scaled(value: str, own: Unit) -> str:
        if own.measures == ("percent",):
            return rf"({value}) \cdot \frac{{1}}{{100}}"
        return rf"({value}) \cdot \frac{{\pi}}{{180}}" if own == Unit(("deg",)) else value

    left, right = scaled(gold, gold_unit), scaled(answer, unit)
    return (left != gold) != (right != answer) and _same_value(left, right)


def _same_ratio(gold: str, answer: str) -> bool:
    """a:b:c is no chain of divisions. Two times of day are equal only as text."""
    if _CLOCK.fullmatch(gold) and _CLOCK.fullmatch(answer):
        return gold.lstrip("0") == answer.lstrip("0")
    wanted, given = split(gold, ":"), split(answer, ":")
    if len(wanted) != len(given):
        ratio, other = (wanted, answer) if len(wanted) > 1 else (given, gold)
        if len(wanted) + len(given) > 3 or (
            _CLOCK.fullmatch(":".join(ratio)) and not re.search("/|frac", other)
        ):
            return False
        return _same_value(r"\frac{{{}}}{{{}}}".format(*ratio), other)
    return set(given) != {"0"} and all(
        same_math(rf"({one}) \cdot ({given[at - 1]})", rf"({other}) \cdot ({wanted[at - 1]})")
        for at, (one, other) in enumerate(zip(wanted, given, strict=True))
    )


def _same_value(gold: str, answer: str) -> bool:
    gold, answer = (without_thousands(plain(side)) for side in (gold, answer))
    gold_text, text = squeezed(gold), squeezed(answer)
    if text in (gold_text, _IN_A_BASE.sub(r"\1", gold_text)):  # the question gave the base
        return True
    if operations(answer) - operations(gold):
        return False
    if len(split(gold_text, ":")) + len(split(text, ":")) > 2:
        return _same_ratio(gold_text, text)
    if re.search(r"\de[-+][1-9]", f"{gold_text} {text}") and same_math(gold, answer):
        return True  # 2e-1 may be twice e, less one
    left, right = read_number(gold_text), read_number(text)
    if left is not None and right is not None:
        slack = max(
            float_noise(gold_text),
            rounding_of(text) if is_endless(left) else 0,
            rounding_of(gold_text) if is_endless(right) else 0,
        )
        return abs(left - right) <= slack
    for number, slack, other in ((left, rounding_of(gold_text), answer), (right, rounding_of(text), gold)):
        if number is not None and slack and (value := endless_value(other)) is not None:
            return abs(value - number) <= slack
    gold, answer = (
        side if number is None else rf"\frac{{{number.numerator}}}{{{number.denominator}}}"
        for side, number in ((gold, left), (answer, right))
    )
    if same_math(gold, answer):
        return True
    # The parser takes a bare log to be of base 10. Beside ln, it is the natural one.
    both = f"{gold} {answer}"
    natural = [re.sub(r"\\log(?![_a-z])", r"\\ln", side) for side in (gold, answer)]
    return r"\ln" in both and natural != [gold, answer] and same_math(*natural)


def _items(text: str) -> tuple[str, list[str]]:
    """A collection's brackets and members. One value is a collection of one, and a ± b of two."""
    brackets, inside = "", text
    if len(split(text, _COMMA)) == 1:
        if re.fullmatch(r"\\text\{[^{}]*\}", text):
            text = plain(text)
        brackets, inside = unbracket(named(text)[1])
        if not brackets or (brackets != _SET and len(split(inside, _COMMA)) == 1):
            brackets, inside = "", text
    brackets = {"{}": _SET, r"\langle\rangle": "()"}.get(brackets, brackets)
    members = split(inside, _COMMA)
    if brackets in ("", _SET):
        members = [signed for member in members for signed in _both_signs(member)]
    return brackets, members


def _both_signs(text: str) -> list[str]:
    parts = re.split(r"\\pm(?![a-zA-Z])", text)
    return [sign.join(parts) for sign in "+-"] if len(parts) == 2 else [text]


def _is_collection(text: str) -> bool:
    brackets, members = _items(text)
    return bool(brackets) or len(members) > 1 or len(split(text, r"\\cup")) > 1


def _same_collection(gold: str, answer: str) -> bool:
    if (_is_region(gold) or _is_region(answer)) and _same_region(gold, answer):
        return True
    (gold_brackets, wanted), (brackets, given) = _items(gold), _items(answer)
    if len(wanted) != len(given) or (len(wanted) == 1 and _SET not in (gold_brackets, brackets)):
        return False
    gold_name, name = (
        named(side)[0] if outer else "" for side, outer in ((gold, gold_brackets), (answer, brackets))
    )
    if gold_name and name and gold_name != name:
        return False
    kinds = {gold_brackets, brackets}
    if kinds <= {"", _SET}:
        # Against x = 1, y = 2, only the order says which bare value is which.
        names = [len({named(member)[0] for member in side} - {""}) for side in (wanted, given)]
        return _in_order(wanted, given) if not min(names) and max(names) > 1 else _in_any_order(wanted, given)
    if kinds == {"", "()"}:
        return not re.search(_OR, f"{gold} {answer}") and _in_order(wanted, given)
    return len(kinds) == 1 and _in_order(wanted, given)


def _is_region(text: str) -> bool:
    """An inequality, a union of intervals or the real line."""
    return bool(_RELATION.search(text)) or r"\cup" in text or r"\mathbb" in text


def _same_region(gold: str, answer: str) -> bool:
    gold_parts, parts = (split(named(side)[1], rf"\\cup|{_OR}") for side in (gold, answer))
    if len(gold_parts) == len(parts) > 1 and _in_any_order(gold_parts, parts):
        return True
    return same_math(plain(named(gold)[1]), plain(named(answer)[1]))


def _rows(text: str) -> list[list[str]]:
    match = _MATRIX.fullmatch(named(text)[1]) if r"\begin" in text else None
    return [split(row, "&") for row in split(match[2], r"\\cr") if row] if match else []


def _same_matrix(gold: str, answer: str) -> bool:
    """A tuple may stand for a column vector."""
    wanted, given = (
        _rows(side) or ([[member] for member in _items(side)[1]] if _items(side)[0] == "()" else [])
        for side in (gold, answer)
    )
    return len(wanted) == len(given) and all(map(_in_order, wanted, given))


def _in_order(wanted: Sequence[str], given: Sequence[str]) -> bool:
    return len(wanted) == len(given) and all(map(_same, wanted, given))


def _in_any_order(wanted: Sequence[str], given: Sequence[str]) -> bool:
    left = list(given)
    for member in wanted:
        match = next((other for other in left if _same(member, other)), None)
        if match is None:
            return False
        left.remove(match)
    return not left
