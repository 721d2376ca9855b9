"""What the figures share: their look, the safety of their text, and how they are saved with their numbers."""

import csv
import math
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font

from pepo_rl.errors import UserError
from pepo_rl.reports.tables import spreadsheet_cell
from pepo_rl.runs.files import replacing

WIDTH = 7.0  # inches: the text of a two-column page
MONOSPACE = "DejaVu Sans Mono"  # both fonts come with matplotlib
# Okabe and Ito's colours, which stay apart under colour blindness. Dashes and markers repeat the difference.
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#555555"
_COLOURS = (BLUE, ORANGE, "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "os^Dv"
_LOOK = {
    "font.family": "DejaVu Sans",
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "errorbar.capsize": 2,
    "text.parse_math": False,  # a dollar sign is a dollar sign
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 220,
}

Row = Mapping[str, Any]
ENTROPY: Row = {"color": ORANGE, "marker": "s", "linestyle": "--", "label": "by entropy H"}
PROXIMAL: Row = {"color": BLUE, "marker": "o", "linestyle": "-", "label": "by proximal entropy e"}


def series(index: int) -> dict[str, Any]:
    styles = {"color": _COLOURS, "linestyle": _DASHES, "marker": _MARKERS}
    return {name: choices[index % len(choices)] for name, choices in styles.items()}


def panels(count: int) -> tuple[Figure, list[Any]]:
    """One panel for each evaluation set, in rows of up to three."""
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH if count > 1 else 0.6 * WIDTH, 0.3 + 2.4 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def legend_above(figure: Figure, handles: Sequence[Any]) -> None:
    """In as many columns as fit. The figure grows, so that many curves do not squeeze the panels."""
    lines = [handle.get_label().split("\n") for handle in handles]
    column = 0.55 + 0.062 * max(len(line) for label in lines for line in label)  # inches
    columns = max(1, int(figure.get_figwidth() / column))
    figure.set_figheight(figure.get_figheight() + 0.17 * math.ceil(sum(map(len, lines)) / columns))
    figure.legend(handles=handles, loc="outside upper center", ncols=columns)


def drawable(text: str, font: str = "DejaVu Sans") -> str:
    """Spells out, as an escape, each character that has no glyph, no width or an effect on its neighbours."""
    return "".join(
        char
        if char == " " or (unicodedata.category(char)[0] in "LNPS" and ord(char) in _glyphs(font))
        else char.encode("unicode_escape").decode()
        for char in text
    )


@cache
def _glyphs(font: str) -> set[int]:
    return set(get_font(findfont(font)).get_charmap())


@contextmanager
def paper_look() -> Iterator[None]:
    """It starts from matplotlib's defaults, as a user's `text.usetex` would run a model's words as TeX."""
    with matplotlib.style.context(["default", _LOOK]):
        yield


def save(stem: Path, rows: Sequence[Row], pages: Iterable[Figure]) -> None:
    """Writes STEM.csv, STEM.pdf with every page, and STEM.png with the first."""
    try:
        with (
            replacing(stem.with_suffix(".csv")) as table,
            replacing(stem.with_suffix(".png")) as picture,
            replacing(stem.with_suffix(".pdf")) as document,
            PdfPages(document) as pdf,
        ):
            with table.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(
                    [rows[0].keys(), *(map(_cell, row.values()) for row in rows)]
                )
            for number, page in enumerate(pages):
                pdf.savefig(page)
                if not number:
                    page.savefig(picture, format="png")
    except OSError as error:
        raise UserError(f"cannot write in {stem.parent}: {error.strerror}; choose another --out") from error


def _cell(value: Any) -> Any:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return f"{value:.8g}" if isinstance(value, float) else spreadsheet_cell(value)
