"""How much of a checkpoint's accuracy comes back when it samples only the top positions by H, or by e."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pepo_rl.config.schema import Config
from pepo_rl.errors import UserError
from pepo_rl.protocols import Engines
from pepo_rl.reports.analyses import style
from pepo_rl.reports.analyses.splicing import Criterion, Splicer
from pepo_rl.runs.samples import Evaluation

Condition = tuple[str, int]  # what chooses the positions, and the percentage that it is to choose
BASE, CHECKPOINT = ("base", 0), ("checkpoint", 100)
CONDITIONS = (BASE, CHECKPOINT, *((by, percent) for percent in (5, 10, 15, 20, 30) for by in ("H", "e")))


@dataclass(frozen=True)
class Point:
    set: str
    by: str
    asked_percent: int
    threshold: float | None
    replaced_percent: float  # of all tokens: those that the checkpoint sampled
    changed_percent: float | None  # those where it did not sample the base model's token
    accuracy_percent: float
    standard_error: float | None  # over problems
    truncated_percent: float
    problems: int
    samples: int
    measure: str = "accuracy"  # or mean score: then `accuracy_percent` is 100 times that

    @property
    def label(self) -> str:
        return self.by if self.threshold is None else f"top {self.asked_percent}% by {self.by}"


def read_points(path: Path) -> list[Point]:
    try:
        return [Point(**point) for point in json.loads(path.read_bytes())] if path.exists() else []
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}); remove it to measure every point again") from error


def missing(points: Sequence[Point], name: str) -> list[Condition]:
    done = {(point.by, point.asked_percent) for point in points if point.set == name}
    return [condition for condition in CONDITIONS if condition not in done]


def measure(
    base: Engines,
    checkpoint: Engines,
    evaluate: Callable[[Engines], Evaluation],
    config: Config,
    conditions: Sequence[Condition],
) -> Iterator[tuple[Point, Evaluation]]:
    """One set's points. Thresholds come from the base model's plain responses, which are the 0% point."""
    plain = evaluate(base)
    for by, percent in conditions:
        threshold: float | None = None
        changed: float | None = None
        if (by, percent) in (BASE, CHECKPOINT):
            evaluation, replaced = evaluate(checkpoint) if percent else plain, float(percent)
        else:
            criterion = Criterion(by, config.credit.window, config.credit.tau)
            scores = [
                criterion.scores(rollout.entropies)
                for group in plain.groups
                for rollout in group
                if len(rollout.entropies)
            ]
            threshold = float(np.quantile(np.concatenate(scores), 1 - percent / 100))
            splicer = Splicer(base, checkpoint, criterion, threshold, config.rollout.max_sequences)
            evaluation = evaluate(splicer)
            tokens = sum(len(rollout.response_ids) for group in evaluation.groups for rollout in group)
            replaced, changed = 100 * splicer.replaced / tokens, 100 * splicer.changed / tokens
        score = evaluation.score
        point = Point(
            set=score.name,
            by=by,
            asked_percent=percent,
            threshold=threshold,
            replaced_percent=replaced,
            changed_percent=changed,
            accuracy_percent=100 * score.accuracy,
            standard_error=None if score.standard_error is None else 100 * score.standard_error,
            truncated_percent=100 * score.truncated,
            problems=score.problems,
            samples=score.samples,
            measure="accuracy" if score.binary else "mean score",
        )
        yield point, evaluation


def draw(points: Sequence[Point]) -> Figure:
    names = list(dict.fromkeys(point.set for point in points))
    figure, panels = style.panels(len(names))
    for name, axes in zip(names, panels, strict=True):
        own = {(point.by, point.asked_percent): point for point in points if point.set == name}
        for end, label, dashes in ((CHECKPOINT, "checkpoint", "-."), (BASE, "base model", ":")):
            axes.axhline(
                own[end].accuracy_percent, color=style.GREY, linestyle=dashes, linewidth=1, label=label
            )
        top, error = own[CHECKPOINT].accuracy_percent, own[CHECKPOINT].standard_error or 0
        axes.axhspan(top - error, top + error, color=style.GREY, alpha=0.1, linewidth=0)
        for by, look in (("H", style.ENTROPY), ("e", style.PROXIMAL)):
            line = [own[BASE], *(point for point in own.values() if point.by == by)]
            _curve(axes, sorted(line, key=lambda point: point.replaced_percent), look)
        axes.set_title(style.drawable(f"{name}, {own[BASE].problems} problems"))
        axes.set_xlabel("tokens sampled from the checkpoint, %")
        binary = all(point.measure == "accuracy" for point in own.values())
        axes.set_ylabel(f"avg@{own[BASE].samples}, % (± s.e.)" if binary else "100 × mean score (± s.e.)")
    style.legend_above(figure, panels[0].get_legend_handles_labels()[0])
    return figure


def _curve(axes: Any, points: Sequence[Point], look: style.Row) -> None:
    axes.errorbar(
        [point.replaced_percent for point in points],
        [point.accuracy_percent for point in points],
        [point.standard_error or 0 for point in points],
        elinewidth=0.7,
        **look,
    )
