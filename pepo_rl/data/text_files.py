"""Decodes text files as people save them: gzipped or not, in UTF-8, UTF-16, UTF-32 or Windows-1252."""

import codecs
import gzip
import io
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from pepo_rl.errors import UserError

Rows: TypeAlias = Iterator[tuple[int, dict[str, Any]]]
Remark: TypeAlias = Callable[[str], object]  # is told each guess that a reader made

MAX_ROW = 256 << 20  # a LiveCodeBench row holds all its tests
PIECE = 1 << 20
_MOST_BLANK = 64 << 20  # in a row. A spreadsheet can end in a million empty rows
_LINE_COST = 32  # the least that a line counts as

_FILLED = re.compile(r"[^\s,;|\ufeff\x1a]")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
_FOREIGN = re.compile(rb"[\x80-\xff]{5}|[\x81\x8d\x8f\x90\x9d]")  # Western text has neither


def read_pieces(path: str, remark: Remark) -> Iterator[str]:
    """The file's lines, each ending in \\n whatever the file used. A long one comes in several pieces."""
    with open(path, "rb") as file:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        encoding = _wide_encoding(stream.peek(4)[:4])
        text = io.TextIOWrapper(stream, encoding or "utf-8-sig", "strict" if encoding else "surrogateescape")
        pieces = _unless_endlessly_blank(iter(lambda: text.readline(PIECE), ""), path)
        yield from pieces if encoding else _utf8_or_windows(pieces, path, remark)


def whole_lines(pieces: Iterable[str], path: str, limit: int) -> Iterator[str]:
    parts: list[str] = []
    number = 1
    for piece in pieces:
        parts.append(piece)
        if (len(parts) - 1) * PIECE + len(piece) > limit:
            raise too_large(path, number, limit)
        if piece[-1] == "\n":
            yield "".join(parts)
            parts.clear()
            number += 1
    if parts:
        yield "".join(parts)


def too_large(path: str, number: int, limit: int) -> UserError:
    return UserError(f"{path}, row {number}: the row is larger than the limit of {limit >> 20} MiB")


def _unless_endlessly_blank(pieces: Iterable[str], path: str) -> Iterator[str]:
    blank = 0
    for piece in pieces:
        blank = 0 if _FILLED.search(piece) else blank + max(len(piece), _LINE_COST)
        if blank > _MOST_BLANK:
            raise UserError(
                f"{path} has nothing but blanks for more than {_MOST_BLANK >> 20} MiB, or "
                f"{_MOST_BLANK // _LINE_COST:,} lines, which is the limit"
            )
        yield piece


def _wide_encoding(head: bytes) -> str | None:
    if head in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    if re.fullmatch(rb"([^\0]\0){2}", head):
        return "utf-16-le"
    return "utf-16-be" if re.fullmatch(rb"(\0[^\0]){2}", head) else None


def _utf8_or_windows(pieces: Iterable[str], path: str, remark: Remark) -> Iterator[str]:
    """The first line that is not ASCII decides. A file that mixes the two is damaged, not Windows-1252."""
    windows: bool | None = None
    number = 1
    for piece in pieces:
        if not piece.isascii():
            stray = _STRAY_BYTE.search(piece) is not None
            if windows is None:
                windows = stray and not _DECODED.search(piece)
                if windows:
                    remark("is not UTF-8, and was read as Windows-1252")
            raw = piece.encode("utf-8", "surrogateescape") if stray else b""
            if stray != windows or _FOREIGN.search(raw):
                raise UserError(
                    f"{path}, line {number}: the file is neither all UTF-8 nor all Windows-1252; "
                    "save it as UTF-8"
                )
            piece = raw.decode("cp1252") if windows else piece
        yield piece
        number += piece.endswith("\n")
