"""Reads CSV and TSV files. Every cell stays text, so 025, 1/2 and None arrive as typed."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from pepo_rl.cells import plain_name
from pepo_rl.data.formats.text_files import Remark, Rows, read_pieces, whole_lines
from pepo_rl.errors import UserError

MAX_TABLE_ROW = 16 << 20
_DELIMITERS = ",;\t|"
_HEAD_LINES = 50  # how far down the header may be


def read_table(path: str, remark: Remark, known: set[str]) -> Rows:
    """Rows are numbered as in a spreadsheet. `known` are the column names that mark the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TABLE_ROW))
    lines = _lines(path, remark)
    head = list(islice(lines, _HEAD_LINES))
    if not any(line.strip() for line in head):
        return
    delimiter, skipped = _find_header(head, known)
    if any(line.strip(_DELIMITERS + " \n") for line in head[:skipped]):
        remark(f"has its header on row {skipped + 1}; what stands above it was skipped")
    quoted = delimiter != "\t" or _has_quoted_cells(islice(_lines(path, lambda _: None), skipped, None))
    if not quoted:
        remark('has quotes that enclose no cell, so every " was read as text')
    records = _records(chain(head[skipped:], lines), delimiter, quoted, path, skipped)
    _, place, cells = next(records)
    header = _header(cells, place)
    needed = max((at + 1 for at, name in enumerate(header) if plain_name(name) in known), default=len(header))
    titles = [cell.strip() for cell in cells]
    for number, place, cells in records:
        trimmed = [cell.strip() for cell in cells]
        if not any(trimmed) or trimmed == titles:  # files that were joined repeat their header
            continue
        if len(cells) < needed or any(trimmed[len(header) :]):
            raise UserError(
                f"{place}: the header has {len(header)} cells, and this row, which starts "
                f"{cells[0][:30]!r}, has {len(cells)}; quote a cell with {delimiter!r} or a line break"
            )
        yield number, dict(zip(header, cells + [""] * len(header), strict=False))


def _lines(path: str, remark: Remark) -> Iterator[str]:
    return (line.strip("\ufeff\x1a") for line in whole_lines(read_pieces(path, remark), path, MAX_TABLE_ROW))


def _has_quoted_cells(lines: Iterable[str]) -> bool:
    """A spreadsheet quotes the cells of a TSV file as in CSV. Most scripts write them bare."""
    try:
        deque(csv.reader(lines, delimiter="\t", skipinitialspace=True, strict=True), maxlen=0)
    except csv.Error:
        return False
    return True


def _find_header(head: list[str], known: set[str]) -> tuple[str, int]:
    """The delimiter and the line that show most known names; failing that, the first line that splits."""

    def merit(choice: tuple[str, int]) -> tuple[int, bool, int, int]:
        delimiter, at = choice
        cells = next(csv.reader([head[at][:65536]], delimiter=delimiter, skipinitialspace=True), [])
        names = {plain_name(cell) for cell in cells} - {""}
        return len(names & known), len(names) > 1, -at, len(cells)

    filled = [at for at, line in enumerate(head) if line.strip()]
    return max(((delimiter, at) for at in filled for delimiter in _DELIMITERS), key=merit)


def _header(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    names = [name or f"column_{at}" for at, name in enumerate(names, start=1)]
    if len(set(names)) < len(names):
        twice = next(name for at, name in enumerate(names) if name in names[:at])
        raise UserError(f"{place}: two columns are named {twice!r}")
    return names


def _records(
    lines: Iterable[str], delimiter: str, quoted: bool, path: str, skipped: int
) -> Iterator[tuple[int, str, list[str]]]:
    quote = '"' if quoted else None
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    number = skipped
    while True:
        number, line = number + 1, skipped + reader.line_num + 1
        place = f"{path}, row {number}" + (f" (line {line})" if line != number else "")
        try:
            yield number, place, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise UserError(f"{place}: a cell is over the limit of {MAX_TABLE_ROW >> 20} MiB") from None
            raise UserError(
                f'{place}: a cell opens with " and does not close with it; inside quotes, write " as ""'
            ) from None
