"""Validation accuracy or any metric over steps, for each group of runs that differ only by seed."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import product
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pepo_rl.errors import UserError
from pepo_rl.evaluation.published import MEAN
from pepo_rl.reports.analyses import style
from pepo_rl.reports.grouping import SetBy, group_runs
from pepo_rl.reports.history import History, Series, by_name, over_seeds
from pepo_rl.reports.results import LeftOut, scored


@dataclass(frozen=True)
class Point:
    curve: str  # the method, and the other settings that differ between curves
    set: str
    step: int
    runs: int
    accuracy_percent: float
    sd: float | None  # the sample's, over seeds
    measure: str  # accuracy, or mean score: then `accuracy_percent` is 100 times that


@dataclass(frozen=True)
class MetricPoint:
    curve: str
    metric: str
    step: int
    runs: int
    mean: float
    sd: float | None


def measure(runs: Sequence[History], set_by: SetBy) -> tuple[list[Point], list[LeftOut]]:
    finished, unfinished = scored(run for run in runs if not run.is_evaluation)
    keys, groups, repeats = group_runs([run for run in finished if run.accuracies], set_by)
    points = []
    for group in groups:
        accuracies = list(map(_accuracies, group.runs))
        graded = {name for run in group.runs for name in run.mean_rewards}
        for name in dict.fromkeys(name for own in accuracies for name in own):
            kind = "mean score" if name in graded or (name == MEAN and graded) else "accuracy"
            for at in over_seeds([own[name] for own in accuracies if name in own]):
                points.append(Point(group.label(keys), name, at.first, at.runs, at.mean, at.sd, kind))
    unevaluated = [LeftOut(run.path, _why_no_curve(run)) for run in finished if not run.accuracies]
    return points, [*unfinished, *unevaluated, *repeats]


def _why_no_curve(run: History) -> str:
    losses = [name for name in run.metrics if name.startswith("eval_loss/")]
    return f"it has only a loss, which --metric {losses[0]} draws" if losses else "it has no evaluations"


def measure_metrics(
    runs: Sequence[History], set_by: SetBy, names: Sequence[str]
) -> tuple[list[MetricPoint], list[LeftOut]]:
    """Of unfinished runs too."""
    known = sorted({name for run in runs for name in run.metrics} - {"step"})
    if missing := [name for name in names if name not in known]:
        raise UserError(f"--metric: no run there has {missing[0]!r}; they have {', '.join(known) or 'none'}")
    keys, groups, repeats = group_runs([run for run in runs if run.metrics], set_by)
    points = [
        MetricPoint(group.label(keys), name, at.first, at.runs, at.mean, at.sd)
        for group, name in product(groups, dict.fromkeys(names))
        for at in over_seeds([run.metrics[name] for run in group.runs if name in run.metrics])
    ]
    return points, repeats


def _accuracies(run: History) -> dict[str, Series]:
    by_step: dict[int, dict[str, float]] = defaultdict(dict)
    for name, series in run.accuracies.items():
        for step, share in zip(series.steps.tolist(), series.values.tolist(), strict=True):
            by_step[int(step)][name] = 100 * share
    for scores in by_step.values():
        scores |= {MEAN: fmean(scores.values())} if len(scores) > 1 else {}
    return by_name((name, step, value) for step, own in by_step.items() for name, value in own.items())


def draw(points: Sequence[Point] | Sequence[MetricPoint]) -> Figure:
    graded = {point.set for point in points if isinstance(point, Point) and point.measure != "accuracy"}
    lines: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for curve, name, step, runs, mean, sd, *_ in map(astuple, points):
        lines[name][curve].append([step, runs, mean, sd or 0])
    curves = list(dict.fromkeys(point.curve for point in points))
    figure, panels = style.panels(len(lines))
    handles = {}
    for name, axes in zip(lines, panels, strict=True):
        for curve, own in lines[name].items():
            steps, runs, mean, sd = np.transpose(sorted(own))
            look, seeds = style.series(curves.index(curve)), int(runs.max())
            label = textwrap.fill(style.drawable(f"{curve} ({seeds} seed{'s' * (seeds > 1)})"), 60)
            [handles[curve]] = axes.plot(steps, mean, label=label, markevery=1 + len(steps) // 25, **look)
            axes.fill_between(steps, mean - sd, mean + sd, color=look["color"], alpha=0.15, linewidth=0)
        measure = "100 × mean score" if name in graded else "accuracy, %"
        measure = "mean" if isinstance(points[0], MetricPoint) else measure
        axes.set(title=style.drawable(name), xlabel="step", ylabel=f"{measure} (± s.d. over seeds)")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    style.legend_above(figure, list(handles.values()))
    return figure
