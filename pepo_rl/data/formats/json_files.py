"""Reads the rows of a JSON file: one object a line, an array of objects, or indented objects in turn."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from pepo_rl.cells import plain_name
from pepo_rl.data.formats.text_files import MAX_ROW, Remark, Rows, read_pieces, whole_lines
from pepo_rl.errors import UserError

_BLANK = " \t\n\ufeff\x1a"  # files that were joined keep their byte-order marks, and DOS ends with ^Z
_MARK = re.compile(f"[^{_BLANK}]")
MAX_DOCUMENT = 2 << 30  # characters of a file that is not one row a line, and so is read whole
_WRAPPERS = ("data", "rows", "items", "records", "examples", "problems", "questions")


class LongFloat(float):
    """A number with more digits than a float holds, which remembers how it was typed."""

    text: str


def _float(text: str) -> float:
    if len(text) <= 15:
        return float(text)
    number = LongFloat(text)
    number.text = text
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if value is not found[key] and value != found[key]:
                raise ValueError(f"the key {key!r} has two values")
    return found


_DECODER = json.JSONDecoder(parse_float=_float, object_pairs_hook=_object, strict=False)


def read_json(path: str, remark: Remark, known: set[str]) -> Rows:
    pieces = read_pieces(path, remark)
    head = []
    for piece in pieces:
        head.append(piece)
        if piece.strip(_BLANK):
            break
    first = head[-1].strip(_BLANK) if head else ""
    if first.startswith("[") or first == "{" or (first[:1] == "{" and first[-1] in ",[{" and "\n" in piece):
        values: Iterator[tuple[int, Any]] = enumerate(_spread_values(chain(head, pieces), path), start=1)
    else:
        values = _line_values(chain(head, pieces), path)
    for number, row in _unwrapped(values, known):
        if not isinstance(row, dict):
            raise UserError(f"{path}, row {number}: a row must be a JSON object, not {repr(row)[:40]}")
        yield number, row


def _unwrapped(values: Iterator[tuple[int, Any]], known: set[str]) -> Iterator[tuple[int, Any]]:
    """A file that is one object, such as {"data": [...]}, holds its rows in that list.

    But one problem may have a list of `examples` too, so the rows are where more `known` names are.
    """
    head = list(islice(values, 2))
    if len(head) == 1 and isinstance(only := head[0][1], dict):
        if rows := _frame_rows(only, known):
            return enumerate(rows, start=1)
        lists = [only[key] for key in _WRAPPERS if isinstance(only.get(key), list)]
        if len(lists) == 1 and lists[0] and all(isinstance(row, dict) for row in lists[0]):
            outer, inner = (len(known & set(map(plain_name, row))) for row in (only, lists[0][0]))
            if not outer or inner > outer:
                return enumerate(lists[0], start=1)
    return chain(head, values)


def _frame_rows(frame: dict[str, Any], known: set[str]) -> list[dict[str, Any]]:
    """The rows of a table as pandas writes it: split, by index, or by column, which is its default."""
    names, data, parts = frame.get("columns"), frame.get("data"), list(frame.values())
    if frame.keys() <= {"columns", "index", "data"} and isinstance(names, list) and isinstance(data, list):
        if len({*map(str, names)}) == len(names) and all(
            isinstance(r, list) and len(r) == len(names) for r in data
        ):
            return [dict(zip(map(str, names), cells, strict=True)) for cells in data]
    elif all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        outer, inner = (
            len(known & set(map(plain_name, keys))) for keys in (frame, parts[0] if parts else ())
        )
        if inner > outer or (not outer and all(map(str.isdecimal, frame))):
            return parts
        return [{column: cells[label] for column, cells in frame.items()} for label in parts[0]]
    return []


def _line_values(pieces: Iterator[str], path: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(whole_lines(pieces, path, MAX_ROW), start=1):
        if line := line.strip(_BLANK):
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                raise _invalid(f"{path}, row {number}", error) from None


def _spread_values(pieces: Iterator[str], path: str) -> Iterator[Any]:
    parts, size = [], 0
    for piece in pieces:
        parts.append(piece)
        if (size := size + len(piece)) > MAX_DOCUMENT:
            raise UserError(f"{path} is over the limit of {MAX_DOCUMENT >> 20} MiB; save it as JSONL")
    text, at = "".join(parts), 0
    del parts
    while mark := _MARK.search(text, at):
        try:
            value, at = _DECODER.raw_decode(text, mark.start())
        except (ValueError, RecursionError) as error:
            line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise _invalid(path + line, error) from None
        yield from value if isinstance(value, list) else [value]


def _invalid(place: str, error: Exception) -> UserError:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        cause += f", near {error.doc[max(error.pos - 20, 0) : error.pos + 20]!r}"
    return UserError(f"{place}: not valid JSON: {cause}")
