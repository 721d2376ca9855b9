"""All that the page says apart from rollouts: the table, the curves, and each run's health and settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pepo_rl.evaluation.grouping import SeedGroup, group_runs
from pepo_rl.evaluation.report import Choice, build_report
from pepo_rl.evaluation.results import LeftOut, read_results
from pepo_rl.evaluation.tables import LEGEND, as_cells, as_text
from pepo_rl.page.curves import Chart, charts
from pepo_rl.page.health import Finding, findings
from pepo_rl.page.history import History, read_histories
from pepo_rl.page.timing import Timing, timing
from pepo_rl.runs.folder import RunFolder

SetBy = Callable[[str], Mapping[str, Any]]  # the settings that a method implies

_POINTS_PER_LINE = 100
_POINTS_OVER_RUNS = 5000  # a large sweep gets coarser lines
_LONGEST_TEXT = 1000


@dataclass(frozen=True)
class Run:
    name: str
    status: str
    error: str
    evaluation: bool  # of a model, with no training
    steps: int
    saved_steps: int
    accuracies: list[
        tuple[str, list[tuple[int, float]]]
    ]  # by set: the first and the latest, with their steps
    findings: list[Finding]
    timing: Timing | None
    settings: dict[str, str]


@dataclass(frozen=True)
class Overview:
    name: str
    made: str
    table: list[list[str]]
    table_keys: int  # how many of its first columns are settings
    table_legend: str
    left_out: list[tuple[str, str]]
    groups: list[tuple[str, int]]  # a label, and the number of seeds
    charts: list[Chart]
    runs: list[Run]


def read_overview(
    top: Path, set_by: SetBy | None, baseline: Choice | None
) -> tuple[Overview, dict[int, tuple[RunFolder, list[int]]]]:
    """Also the runs that saved rollouts, by their place in the overview: one seed of each group first."""
    histories, damaged = read_histories(top)
    results, unfinished = read_results([str(top)])
    used = {run.settings["method"] for run in histories} | {result.settings["method"] for result in results}
    methods = {method: set_by(method) for method in used} if set_by else {}
    report = build_report(results, unfinished, methods, baseline)
    keys, groups, repeats = group_runs([run.identity for run in histories], methods)
    by_path = {run.identity.path: run for run in histories}
    points = min(max(_POINTS_OVER_RUNS // len(histories), 5), _POINTS_PER_LINE)
    saved = [run.folder.saved_steps() for run in histories]
    repeats = [LeftOut(run.path, f"{run.reason}, so the curves leave it out too") for run in repeats]
    reasons = {run.path: run.reason for run in [*report.left_out, *damaged, *repeats]}
    overview = Overview(
        name=top.resolve().name,
        made=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        table=[list(map(_short, row)) for row in as_cells(report)] if report.rows else [],
        table_keys=len(report.keys),
        table_legend=LEGEND,
        left_out=[(_name(Path(path), top), _short(reason)) for path, reason in reasons.items()],
        groups=[(_label(group, keys), len(group.results)) for group in groups],
        charts=charts([[by_path[result.path] for result in group.results] for group in groups], points),
        runs=[_run(run, top, len(steps), points) for run, steps in zip(histories, saved, strict=True)],
    )
    rank = {result.path: place for group in groups for place, result in enumerate(group.results)}
    order = sorted(range(len(histories)), key=lambda i: rank.get(histories[i].identity.path, len(rank)))
    return overview, {i: (histories[i].folder, saved[i]) for i in order if saved[i]}


def _run(run: History, top: Path, saved: int, points: int) -> Run:
    return Run(
        name=_name(run.folder.path, top),
        status=run.status,
        error=_short(run.error),
        evaluation=run.settings["command"] == "eval",
        steps=run.steps,
        saved_steps=saved,
        accuracies=[
            (name, [(int(s.steps[i]), float(s.values[i])) for i in sorted({0, len(s.steps) - 1})])
            for name, s in run.accuracies.items()
        ],
        findings=findings(run),
        timing=timing(run, points),
        settings={key: _short(as_text(value)) for key, value in run.settings.items() if key != "command"},
    )


def _name(path: Path, top: Path) -> str:
    return top.resolve().name if path == top else str(path.relative_to(top))


def _label(group: SeedGroup, keys: Sequence[str]) -> str:
    chosen = [
        f"{key}={as_text(group.settings[key])}" for key in keys if key != "method" and group.chosen.get(key)
    ]
    return _short(", ".join([as_text(group.settings["method"]), *chosen]))


def _short(text: str) -> str:
    return text[:_LONGEST_TEXT] + "…" * (len(text) > _LONGEST_TEXT)
