"""Validation accuracy over steps, for each group of runs that differ only by seed."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pepo_rl.analysis import style
from pepo_rl.evaluation.grouping import Methods, SeedGroup, group_runs
from pepo_rl.evaluation.intervals import spread
from pepo_rl.evaluation.published import MEAN
from pepo_rl.evaluation.results import LeftOut, Result
from pepo_rl.runs.folder import RunFolder


@dataclass(frozen=True)
class Point:
    curve: str  # the method, and the other settings that differ between curves
    set: str
    step: int
    runs: int
    accuracy_percent: float
    sd: float | None  # the sample's, over seeds


def measure(results: Sequence[Result], methods: Methods) -> tuple[list[Point], list[LeftOut]]:
    trained = [result for result in results if result.settings["command"] == "train"]
    evaluated = [result for result in trained if RunFolder(Path(result.path)).scores()]
    keys, groups, repeats = group_runs(evaluated, methods)
    points = []
    for group in groups:
        accuracies = defaultdict(list)
        for result in group.results:
            for place, accuracy in _accuracies(result).items():
                accuracies[place].append(accuracy)
        for (name, step), values in accuracies.items():
            over_seeds = spread(values)
            points.append(Point(_label(group, keys), name, step, len(values), over_seeds.mean, over_seeds.sd))
    unevaluated = [
        LeftOut(result.path, "it has no evaluations") for result in trained if result not in evaluated
    ]
    return points, [*unevaluated, *repeats]


def _accuracies(result: Result) -> dict[tuple[str, int], float]:
    by_step: dict[int, dict[str, float]] = defaultdict(dict)
    for score in RunFolder(Path(result.path)).scores():
        by_step[score["step"]][score["name"]] = 100 * score["accuracy"]
    for scores in by_step.values():
        scores |= {MEAN: fmean(scores.values())} if len(scores) > 1 else {}
    return {(name, step): value for step, scores in by_step.items() for name, value in scores.items()}


def _label(group: SeedGroup, keys: Sequence[str]) -> str:
    others = [f"{key}={group.settings[key]}" for key in keys if key != "method" and group.chosen.get(key)]
    return ", ".join([group.settings["method"], *others])


def draw(points: Sequence[Point]) -> Figure:
    names, curves = (list(dict.fromkeys(getattr(p, field) for p in points)) for field in ("set", "curve"))
    figure, panels = style.panels(len(names))
    handles = {}
    for name, axes in zip(names, panels, strict=True):
        for index, curve in enumerate(curves):
            if not (own := [point for point in points if (point.set, point.curve) == (name, curve)]):
                continue
            steps, mean, sd = np.transpose(sorted((p.step, p.accuracy_percent, p.sd or 0) for p in own))
            look, runs = style.series(index), max(point.runs for point in own)
            label = textwrap.fill(style.drawable(f"{curve} ({runs} seed{'s' * (runs > 1)})"), 60)
            [handles[curve]] = axes.plot(steps, mean, label=label, **look)
            axes.fill_between(steps, mean - sd, mean + sd, color=look["color"], alpha=0.15, linewidth=0)
        axes.set(title=style.drawable(name), xlabel="step", ylabel="accuracy, % (± s.d. over seeds)")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    style.legend_above(figure, list(handles.values()))
    return figure
