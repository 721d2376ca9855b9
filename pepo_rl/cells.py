"""Looks up a row's cells by their columns' names, however those are spelt."""

import ast
import json
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

Row: TypeAlias = Mapping[str, Any]
Tiers: TypeAlias = tuple[tuple[str, ...], ...]

_ABSENT = object()


class Cell(NamedTuple):
    column: str
    value: Any


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """`Final Answer`, `finalAnswer` and `FINAL-ANSWER` are all final_answer."""
    return "_".join(re.sub(r"(?<=[a-z])(?=[A-Z])|-", " ", name).casefold().split())


def find_cells(row: Row, tiers: Tiers) -> list[Cell]:
    """The row's cells in the first tier that it has. Names match in any case, and may be dotted paths."""
    for tier in _candidates(tuple(row), tiers):
        cells = []
        for key, rest in tier:
            value = _descend(row[key], rest) if rest else row[key]
            if value is not _ABSENT:
                cells.append(Cell(".".join((key, *rest)) if rest else key, value))
        if cells:
            return cells
    return []


@lru_cache(maxsize=256)
def _candidates(keys: tuple[str, ...], tiers: Tiers) -> list[list[tuple[str, tuple[str, ...]]]]:
    def matches(name: str) -> list[tuple[str, tuple[str, ...]]]:
        if whole := [key for key in keys if plain_name(key) == plain_name(name)]:
            return [(key, ()) for key in whole]
        head, *rest = name.split(".")
        return [(key, tuple(rest)) for key in keys if plain_name(key) == plain_name(head)]

    found = ([match for name in tier for match in matches(name)] for tier in tiers)
    return [tier for tier in found if tier]


def _descend(value: Any, path: tuple[str, ...]) -> Any:
    for part in path:
        value = parsed(value)
        if isinstance(value, list) and re.fullmatch(r"-?\d+", part) and -len(value) <= int(part) < len(value):
            value = value[int(part)]
        elif isinstance(value, dict):
            key = part if part in value else {plain_name(key): key for key in value}.get(plain_name(part))
            value = value.get(key, _ABSENT)
        else:
            return _ABSENT
    return value


def parsed(value: Any) -> Any:
    """A table holds nested values as JSON or as Python's own notation. Other text stays text."""
    if not (isinstance(value, str) and value.startswith(("{", "["))):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return value


def as_typed(value: Any) -> str | None:
    if isinstance(value, str):
        return value.strip() or None
    if type(value) is int:
        return str(value)
    if isinstance(value, float | Decimal):
        if math.isnan(value):
            return None
        number = Decimal(getattr(value, "text", None) or str(value))
        if not number.is_finite() or abs(number.adjusted()) > 400:
            return str(number)
        digits = f"{number or Decimal(0):f}"
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    if isinstance(value, list) and len(value) == 1 and not isinstance(value[0], list | dict):
        return as_typed(value[0])
    if value is None or value == []:
        return None
    if isinstance(value, bytes):
        return as_typed(value.decode(errors="backslashreplace"))
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
