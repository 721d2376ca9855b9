"""Decodes text files as people save them: gzipped or not, in UTF-8, UTF-16, UTF-32 or Windows-1252."""

import codecs
import gzip
import io
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

from charset_normalizer import from_bytes

from pepo_rl.errors import UserError

Rows: TypeAlias = Iterator[tuple[int, dict[str, Any]]]
Remark: TypeAlias = Callable[[str], object]  # is told each guess that a reader made

MAX_ROW = 256 << 20  # a LiveCodeBench row holds all its tests
PIECE = 1 << 20
_MOST_BLANK = 64 << 20  # in a row. A spreadsheet can end in a million empty rows
_LINE_COST = 32  # the least that a line counts as

_FILLED = re.compile(r"[^\s,;|\ufeff\x1a]")
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252", "utf_16_le", "utf_16_be"]  # by preference
_SPACE = re.compile("[ \n]")
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{5}|[\xc2\xc3][\x80-\xbf]")  # another script, or a line of UTF-8


def read_pieces(path: str, remark: Remark) -> Iterator[str]:
    """The file's lines, each ending in \\n whatever the file used. A long one comes in several pieces."""
    newlines, blank = io.IncrementalNewlineDecoder(None, translate=True), 0
    for text in _decoded(path, remark):
        text = newlines.decode(text)
        blank = 0 if _FILLED.search(text) else blank + max(len(text), text.count("\n") * _LINE_COST)
        if blank > _MOST_BLANK:
            raise UserError(
                f"{path} has nothing but blanks for more than {_MOST_BLANK >> 20} MiB, or "
                f"{_MOST_BLANK // _LINE_COST:,} lines, which is the limit"
            )
        yield from io.StringIO(text)


def _decoded(path: str, remark: Remark) -> Iterator[str]:
    """ASCII reads alike in UTF-8 and Windows-1252, so the first block that holds more decides."""
    with open(path, "rb") as file:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        while (block := bytearray(stream.read(PIECE))) and block.isascii() and 0 not in block[:4]:
            yield block.decode()
        if not block:
            return
        while len(block) < 2 * PIECE and not block[-2:].isascii() and (more := stream.read(4)):
            block += more  # to the end of a character
        # Its own ranking takes LaTeX for noise, and then reads valid UTF-8 as Windows-1252.
        readings = from_bytes(block, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
        best = min(
            readings,
            key=lambda each: (
                "\0" in str(each)[:4],
                not _SPACE.search(str(each)),
                _ENCODINGS.index(each.encoding),
            ),
            default=None,
        )
        if best is None or (best.encoding == "cp1252" and _NOT_WESTERN.search(block)):
            raise UserError(f"{path} is not all UTF-8, UTF-16, UTF-32 or Windows-1252; save it as UTF-8")
        if best.encoding == "cp1252":
            remark("is not UTF-8, and was read as Windows-1252")
        yield from codecs.iterdecode(
            chain([bytes(block)], iter(partial(stream.read, PIECE), b"")), best.encoding
        )


def whole_lines(pieces: Iterable[str], path: str, limit: int) -> Iterator[str]:
    parts: list[str] = []
    number, size = 1, 0
    for piece in pieces:
        if (size := size + len(piece)) > limit:
            raise too_large(path, number, limit)
        if piece[-1] != "\n":
            parts.append(piece)
            continue
        yield "".join([*parts, piece]) if parts else piece
        parts, number, size = [], number + 1, 0
    if parts:
        yield "".join(parts)


def too_large(path: str, number: int, limit: int) -> UserError:
    return UserError(f"{path}, row {number}: the row is larger than the limit of {limit >> 20} MiB")
