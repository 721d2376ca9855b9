"""Finds answers that equal the gold only because they copy the question."""

import re
from collections import Counter
from collections.abc import Iterator
from math import gcd

from pepo_rl.rewards.math.equivalence import equivalent, named
from pepo_rl.rewards.math.notation import clean, split, squeezed
from pepo_rl.rewards.math.units import split_unit

_MATH = re.compile(r"(?<!\\)\$\$?(.+?)(?<!\\)\$\$?|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_PROSE = re.compile(r"(?<![\\a-zA-Z])(?!sqrt|sin\b|cos\b|tan\b|log\b|ln\b|pi\b)[a-zA-Z]{2,}|[?:\n]|\. ")
_TOKEN = re.compile(r"\\[a-zA-Z]+|\d+(?:\.\d+)?|[^{}]")
_SPELLINGS = {r"\frac": "/", r"\div": "/", r"\cdot": "*", r"\times": "*"}
_FINISHED = re.compile(r"-?(?:\d+\.\d+%?|\d+%|(\d+)/(\d+)|\\frac\{(\d+)\}\{(\d+)\})")
_ASKS_FOR_A_FORM = re.compile(
    r"\bconvert|\b(?:as|to|in)(?: \w+){0,2} (?:fraction|decimal|percent|mixed)", re.I
)
_LONGEST = 20_000  # characters of a question that are searched


def copies(question: str, gold: str, answer: str, *, reordered: bool = False) -> bool:
    """Whether the answer repeats an expression of the question, and the gold does not.

    With `reordered`, algebra also finds one whose terms were moved, or that gained a `+ 0`.
    """
    value = _value(answer)
    if re.fullmatch(r"-?\d+|\\?[a-zA-Z]+", squeezed(value)):
        return False
    if _is_finished(squeezed(value)) and not _ASKS_FOR_A_FORM.search(question):
        return False  # a question that mentions 0.5 may well have that answer
    terms, gold_terms = _terms(value), _terms(_value(gold))
    for expression in _expressions(question[:_LONGEST]) if terms != gold_terms else ():
        if _tokens(expression) == _tokens(value):
            return True
        its = _terms(expression)
        nested = its.total() > 1 and its <= terms and not its <= gold_terms
        if reordered and nested and not _is_finished(squeezed(value)) and equivalent(expression, value):
            return True
    return False


def _value(answer: str) -> str:
    value = named(clean(answer), checked=False)[1]
    return value if value.endswith("%") else split_unit(value)[0]


def _is_finished(number: str) -> bool:
    """A decimal, a percentage, or a fraction in its lowest terms."""
    if not (match := _FINISHED.fullmatch(number)):
        return False
    top, bottom = [int(part) for part in match.groups() if part] or (1, 2)
    return gcd(top, bottom) == 1 < bottom


def _expressions(question: str) -> Iterator[str]:
    spans = ["".join(groups) for groups in _MATH.findall(question)]
    spans += _PROSE.split(_MATH.sub("\n", question))
    for span in dict.fromkeys(spans):
        if re.search(r"\S.*\S", span, re.DOTALL):
            whole = clean(re.sub(r"\\(?:begin|end)\{(?:align|equation)\w*\*?\}|&(?==)", "", span)).strip(
                " ,;?"
            )
            yield from {whole, *split(whole, r"=|[,;] ")}


def _tokens(text: str) -> list[str]:
    text = re.sub(r"\\frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text.replace(r"\text", ""))
    return [_SPELLINGS.get(token, token) for token in _TOKEN.findall(text) if token != " "]


def _terms(text: str) -> Counter[str]:
    return Counter(token for token in _tokens(text) if token not in "()[]*+")
