"""Reads any supported file as numbered rows."""

import os
import zlib
from collections.abc import Iterable
from pathlib import PurePath

from pepo_rl.cells import plain_name
from pepo_rl.data.formats.json_files import read_json
from pepo_rl.data.formats.nested import decoded
from pepo_rl.data.formats.tables import read_table
from pepo_rl.data.formats.text_files import Remark, Rows, read_pieces
from pepo_rl.data.rows.columns import KNOWN_COLUMNS
from pepo_rl.errors import UserError

JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv", ".tab")
SUFFIXES = (*JSON, *TABLES, ".parquet", ".arrow")

_UNREADABLE = {
    b"PK\x03\x04": "a workbook or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
    b"\xfd7zXZ": "compressed with xz; unpack it",
    b"BZh": "compressed with bzip2; unpack it",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run git lfs pull",
}


def suffix(path: str) -> str:
    return PurePath(path.lower().removesuffix(".gz")).suffix


def read_rows(path: str, named: Iterable[str | None], remark: Remark, decodes: bool = True) -> Rows:
    """Each row with its number: the line in JSONL, the spreadsheet's row in a table, else its place from 1.

    The columns that the user has `named` help to find a table's header. Empty rows are skipped.
    Without `decodes`, nested values that were stored as text stay text.
    """
    parts = (part for column in named if column for part in (column, column.partition(".")[0]))
    known = KNOWN_COLUMNS | set(map(plain_name, parts))
    in_table = suffix(path) in TABLES
    try:
        rows = _reader(os.path.expanduser(path), known, lambda said: remark(f"{path} {said}"), decodes)
        for number, row in rows:
            if any(row.values()) or any(value not in (None, "") for value in row.values()):
                try:
                    yield number, decoded(row, known, in_table) if decodes else row
                except UserError as error:
                    raise UserError(f"{path}, row {number}: {error}") from None
    except FileNotFoundError:
        raise UserError(f"there is no file {path}") from None
    except UnicodeError:
        raise UserError(f"{path} changes its encoding, or is cut short; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _reader(path: str, known: set[str], remark: Remark, decodes: bool) -> Rows:
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{path} is a folder, a pipe or a device, not a file")
    with open(path, "rb") as file:
        head = file.read(32)
    for magic, what in _UNREADABLE.items():
        if head.startswith(magic):
            raise UserError(f"{path} is {what}")
    if head.startswith(b"PAR1") or suffix(path) in (".parquet", ".arrow"):
        from pepo_rl.data.formats.arrow_files import read_arrow  # pyarrow takes a while to import

        return read_arrow(path, head.startswith(b"PAR1") or suffix(path) == ".parquet", decodes)
    if suffix(path) in JSON or (suffix(path) not in TABLES and _opens_like_json(path)):
        return read_json(path, remark, known)
    return read_table(path, remark, known)


def _opens_like_json(path: str) -> bool:
    starts = (piece.lstrip("\ufeff \t\n") for piece in read_pieces(path, lambda _: None))
    return next(filter(None, starts), "").startswith(("{", "["))
