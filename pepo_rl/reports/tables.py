"""A report as Markdown, CSV, LaTeX or JSON. In each, text from users stays text."""

import csv
import io
import json
import re
from collections.abc import Callable
from dataclasses import asdict, astuple
from typing import Any

from pepo_rl.evaluation.published import MEAN
from pepo_rl.reports.comparison import Report, Row
from pepo_rl.reports.grouping import as_text
from pepo_rl.reports.intervals import Spread
from pepo_rl.reports.results import LOSS
from pepo_rl.system.terminal import printable

# An underscore inside a word is no markup, and a colon or a dot is only in what would become a link.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|~&$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # `\\` would read these at the start of the next row
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$"}
)


def legend(report: Report) -> str:
    if report.rows and not report.sets:
        measure = "Final loss, of which less is better"
    elif _is_mixed(report):
        measure = "Final accuracy in percent, or 100 times the mean score where it says so"
    elif any(row.mean_scores for row in report.rows):
        measure = "100 times the final mean score"
    else:
        measure = "Final accuracy in percent"
    text = f"{measure}: mean ± sample standard deviation over seeds. Intervals are Welch's, at 95%."
    if any(row.failures for row in report.rows):
        text += " Failures are calls of the reward or of a tool that gave no result in those evaluations."
    return text


def as_markdown(report: Report) -> str:
    def escaped(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", _line(text))

    lines = []
    if report.rows:
        rows = _cells(report, escaped)
        widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
        lines += ["", legend(report), ""]
    if report.left_out:
        lines += ["Left out:", "", *(f"- run {escaped(f'{r.path}: {r.reason}')}" for r in report.left_out)]
    return "\n".join(lines).rstrip()


def as_latex(report: Report) -> str:
    def escaped(text: str) -> str:
        return _line(text).translate(_LATEX)

    header, *rows = _cells(report, escaped)
    columns = "l" * len(report.keys) + "r" * (len(header) - len(report.keys))
    head, *body = (" & ".join(row) + r" \\" for row in (header, *rows))
    lines = [
        rf"\begin{{tabular}}{{{columns}}}",
        r"\hline",
        head,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}",
    ]
    notes = [legend(report), *(f"Left out: {run.path}: {run.reason}" for run in report.left_out)]
    return "\n".join(lines + [f"% {_line(note)}" for note in notes])


def as_csv(report: Report) -> str:
    figures = ("mean", "sd", "difference", "difference_low", "difference_high")
    header = [*report.keys, "runs", "baseline", *(f"{name}_{f}" for name in report.sets for f in figures)]
    parts = _part_names(report)
    added = ["mean_scores", "failures", *(f"{name}_{f}" for name in parts for f in figures[:2])]
    rows: list[list[Any]] = [[*header, "status", *added]]
    for row in report.rows:
        cells = [*(row.settings.get(key, "") for key in report.keys), len(row.runs), row.baseline or ""]
        for name in report.sets:
            values = [
                v for part in (row.scores, row.differences) if name in part for v in astuple(part[name])
            ]
            cells += ["" if v is None else round(v, 6) for v in values] + [""] * (len(figures) - len(values))
        cells += ["finished", ", ".join(row.mean_scores), row.failures]
        for name in parts:
            pair = astuple(row.parts[name]) if name in row.parts else (None, None)
            cells += ["" if v is None else round(v, 6) for v in pair]
        rows.append(cells)
    for run in report.left_out:
        rows.append([*[""] * len(header), f"left out: {run.path}: {run.reason}", *[""] * len(added)])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([map(spreadsheet_cell, row) for row in rows])
    return text.getvalue().rstrip("\n")


def as_json(report: Report) -> str:
    return json.dumps(asdict(report), indent=2, default=str)


def as_cells(report: Report) -> list[list[str]]:
    """The header and the rows as plain text, for a format that escapes it itself."""
    return _cells(report, _line)


FORMATS = {"md": as_markdown, "csv": as_csv, "latex": as_latex, "json": as_json}


def _cells(report: Report, escaped: Callable[[str], str]) -> list[list[str]]:
    sets = report.sets if len(report.sets) > 2 else report.sets[:1]  # the mean of one set says nothing more
    compared = any(row.baseline for row in report.rows)
    parts, mixed = _part_names(report), _is_mixed(report)
    failed = any(row.failures for row in report.rows)
    header = [*report.keys, "runs", *sets, *["difference"] * compared, *parts, *["failures"] * failed]
    rows = [list(map(escaped, header))]
    for row in report.rows:
        cells = [*(escaped(as_text(row.settings.get(key, ""))) for key in report.keys), str(len(row.runs))]
        for name in sets:
            label = " (mean score)" if mixed and name in row.mean_scores else ""
            cells.append(escaped(_score(row.scores.get(name)) + label))
        cells += [_difference(row, escaped)] if compared else []
        cells += [escaped(_score(row.parts.get(name), 4 if name.endswith(LOSS) else 2)) for name in parts]
        rows.append(cells + ([str(row.failures)] if failed else []))
    return rows


def _part_names(report: Report) -> list[str]:
    return list(dict.fromkeys(name for row in report.rows for name in row.parts))


def _is_mixed(report: Report) -> bool:
    """Whether it has both accuracies and mean scores."""
    return len({name in row.mean_scores for row in report.rows for name in row.scores}) > 1


def _score(score: Spread | None, digits: int = 2) -> str:
    if score is None:
        return ""
    return f"{score.mean:.{digits}f}" + ("" if score.sd is None else f" ± {score.sd:.{digits}f}")


def _difference(row: Row, escaped: Callable[[str], str]) -> str:
    if row.baseline is None:
        return ""
    gap = row.differences[MEAN]
    interval = "" if gap.low is None else f" ({gap.low:+.2f}, {gap.high:+.2f})"
    return f"{gap.mean:+.2f}{interval} vs {escaped(row.baseline.removeprefix('method='))}"


def spreadsheet_cell(value: Any) -> Any:
    if type(value) in (int, float):
        return value
    text = _line(as_text(value))
    # A spreadsheet runs a cell that starts so, and in some locales starts a cell at each semicolon.
    return re.sub(r"(^|;)(?=[\s\"]*[=+@-])", r"\1'", text)


def _line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
