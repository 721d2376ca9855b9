"""Streams the rows of a JSON file: one object a line, an array of objects, or indented objects in turn."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from pepo_rl.data.columns import plain_name
from pepo_rl.data.text_files import MAX_ROW, PIECE, Remark, Rows, read_pieces, too_large, whole_lines
from pepo_rl.errors import UserError

_BLANK = " \t\n\ufeff\x1a"  # files that were joined keep their byte-order marks, and DOS ends with ^Z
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
        values = _spread_values(chain(head, pieces), path)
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
        lists = [only[key] for key in _WRAPPERS if isinstance(only.get(key), list)]
        if len(lists) == 1 and lists[0] and all(isinstance(row, dict) for row in lists[0]):
            outer, inner = (len(known & set(map(plain_name, row))) for row in (only, lists[0][0]))
            if not outer or inner > outer:
                return enumerate(lists[0], start=1)
    return chain(head, values)


def _line_values(pieces: Iterator[str], path: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(whole_lines(pieces, path, MAX_ROW), start=1):
        if line := line.strip(_BLANK):
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                raise _invalid(path, number, error) from None


def _spread_values(pieces: Iterator[str], path: str) -> Iterator[tuple[int, Any]]:
    window = _Window(pieces, path)
    number = 0
    while start := window.peek():
        if start != "[":
            number += 1
            yield number, window.value(number)
            continue
        window.at += 1
        while window.peek() != "]":
            number += 1
            yield number, window.value(number)
            if window.peek() == ",":
                window.at += 1
            elif window.peek() != "]":
                raise UserError(f"{path}, row {number}: not valid JSON: a comma or ] should follow this row")
        window.at += 1


class _Window:
    """The part of a file that is being parsed."""

    _MARK = re.compile(f"[^{_BLANK}]")

    def __init__(self, pieces: Iterator[str], path: str) -> None:
        self.pieces, self.path = pieces, path
        self.text, self.at, self.lines_before = "", 0, 0

    def peek(self) -> str:
        """Moves to the next character that is not blank; at the file's end there is none."""
        while not (mark := self._MARK.search(self.text, self.at)):
            self.at = len(self.text)
            if not self._widen():
                return ""
        self.at = mark.start()
        return mark[0]

    def value(self, number: int) -> Any:
        while True:
            try:
                value, self.at = _DECODER.raw_decode(self.text, self.at)
                return value
            except json.JSONDecodeError as error:
                line = self.lines_before + error.lineno
                cut_off = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if cut_off and len(self.text) - self.at > MAX_ROW:
                    raise too_large(self.path, number, MAX_ROW) from None
                if not (cut_off and self._widen()):
                    raise _invalid(self.path, number, error, f"line {line}, ") from None
            except (ValueError, RecursionError) as error:
                raise _invalid(self.path, number, error) from None

    def _widen(self) -> bool:
        self.lines_before += self.text.count("\n", 0, self.at)
        parts = [self.text[self.at :]]
        # Doubling keeps the time linear in the size of a large row.
        wanted = min(max(len(parts[0]), PIECE), MAX_ROW + 1 - len(parts[0]))
        for piece in self.pieces:
            parts.append(piece)
            if (wanted := wanted - len(piece)) <= 0:
                break
        self.text, self.at = "".join(parts), 0
        return len(parts) > 1


def _invalid(path: str, number: int, error: Exception, line: str = "") -> UserError:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at {line}column {error.colno}"
        cause += f", near {error.doc[max(error.pos - 20, 0) : error.pos + 20]!r}"
    return UserError(f"{path}, row {number}: not valid JSON: {cause}")
