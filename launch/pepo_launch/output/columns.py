"""Rows of text as columns on a terminal."""

from collections.abc import Sequence
from itertools import zip_longest

from pepo_rl.system.terminal import printable


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """The first column is set to the left and the others to the right. Rows may be short."""
    cells = [[printable(cell).replace("\n", "\\n").replace("\t", "\\t") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*cells, fillvalue="")]
    lines = (
        "  ".join(cell.rjust(widths[i]) if i else cell.ljust(widths[0]) for i, cell in enumerate(row))
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)
