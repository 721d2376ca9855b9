"""How H and e depend on a prompt's difficulty, and where a top-20% rule by each of them lands."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pepo_rl.algorithm.success import passed, right_or_wrong
from pepo_rl.config.schema import CreditConfig
from pepo_rl.errors import UserError
from pepo_rl.records import Floats, Rollout
from pepo_rl.reports.analyses import style
from pepo_rl.reports.analyses.measures import Tally, by_position, proximal
from pepo_rl.reports.analyses.saved import Step

_TOP = 0.2
_BINS = ("hard", "medium", "easy")
_DECILES = 10


@dataclass(frozen=True)
class Slice:
    """The tokens of one difficulty, or of one tenth of each response. Errors are standard, over prompts."""

    split: str  # difficulty or position
    part: str
    prompts: int
    tokens: int
    mean_H: float
    mean_H_error: float
    mean_e: float
    mean_e_error: float
    top_by_H_percent: float  # the share of these tokens that are in their step's top 20%
    top_by_H_error: float
    top_by_e_percent: float
    top_by_e_error: float


def measure(steps: Iterable[Step], credit: CreditConfig) -> list[Slice]:
    tallies: dict[tuple[str, str], Tally] = defaultdict(Tally)
    sizes = set()
    for step in steps:
        if credit.success_threshold is None and not right_or_wrong([r for group in step for r in group]):
            raise UserError(
                "difficulty counts a prompt's passes, and these scores do not tell right from wrong; "
                "say which pass, with credit.success_threshold"
            )
        scores = [[_scores(rollout, credit) for rollout in group] for group in step]
        # Once over the whole step, as the top-fraction rule takes it.
        thresholds = np.quantile(np.hstack([s for group in scores for s in group]), 1 - _TOP, axis=1)
        for group, responses in zip(step, scores, strict=True):
            sizes.add(len(group))
            tokens = sum(s.shape[1] for s in responses)
            sums = np.sum([_decile_sums(s, thresholds) for s in responses], axis=0)  # [figure, decile]
            passes = [passed(rollout, credit.success_threshold) for rollout in group]
            scored = len(group) - passes.count(None)
            if scored >= min(len(group), 2):
                tallies["difficulty", _bin(passes.count(True), scored)].add(sums.sum(1), tokens)
            for decile in range(_DECILES):
                tallies["position", f"{10 * decile}–{10 * decile + 10}%"].add(
                    sums[:, decile], tokens / _DECILES
                )
    bins = [_slice("difficulty", _label(name, sizes), tallies["difficulty", name]) for name in _BINS]
    return bins + [
        _slice(split, part, tally) for (split, part), tally in tallies.items() if split == "position"
    ]


def _scores(rollout: Rollout, credit: CreditConfig) -> Floats:
    """[2, T]: H and e."""
    return np.stack([rollout.entropies, proximal(rollout.entropies, credit.window, credit.tau)])


def _decile_sums(scores: Floats, thresholds: Floats) -> Floats:
    figures = [*scores, *(100.0 * (scores >= thresholds[:, None]))]
    return np.stack([by_position(values, _DECILES) * len(values) / _DECILES for values in figures])


def _bin(passes: int, size: int) -> str:
    """The paper's 0–1, 2–6 and 7–8 passes of 8, as shares so that any group size will do."""
    if size < 2:
        raise UserError(
            "difficulty counts the passes among a prompt's responses, and these prompts have one each; "
            "to sample 8 from a run's model, name the run as model.path=..."
        )
    return _BINS[(8 * passes > size) + (8 * passes >= 7 * size)]


def _label(name: str, sizes: set[int]) -> str:
    size = min(sizes)
    passes = [count for count in range(size + 1) if _bin(count, size) == name]
    if len(sizes) > 1 or not passes:
        return name
    return f"{name} ({'–'.join(map(str, sorted({passes[0], passes[-1]})))} of {size} pass)"


def _slice(split: str, part: str, tally: Tally) -> Slice:
    pairs = np.column_stack([np.broadcast_to(values, 4) for values in (tally.mean, tally.standard_error)])
    return Slice(split, part, tally.prompts, round(tally.weight), *pairs.ravel().tolist())


def draw(slices: Sequence[Slice]) -> Figure:
    bins, deciles = slices[: len(_BINS)], slices[len(_BINS) :]
    figure = Figure(figsize=(style.WIDTH, 5), layout="constrained")
    (entropy, proximal_entropy), (top_by_bin, top_by_decile) = figure.subplots(2, 2)
    places = np.arange(len(bins))
    for axes, name, look, title, unit in (
        (entropy, "mean_H", style.ENTROPY, "mean entropy H", "nats"),
        (proximal_entropy, "mean_e", style.PROXIMAL, "mean proximal entropy e", "share of the window"),
    ):
        means, errors = _columns(bins, name, f"{name}_error")
        axes.bar_label(axes.bar(places, means, 0.6, yerr=errors, color=look["color"]), fmt="%#.3g", padding=2)
        axes.set(title=title, ylabel=f"{unit} (± s.e.)", ymargin=0.15)
    for shift, name, look, hatch in ((-0.18, "H", style.ENTROPY, "////"), (0.18, "e", style.PROXIMAL, "")):
        columns = (f"top_by_{name}_percent", f"top_by_{name}_error")
        shares, errors = _columns(bins, *columns)
        paint = {"color": look["color"], "hatch": hatch, "edgecolor": "white", "label": look["label"]}
        top_by_bin.bar(places + shift, shares, 0.36, yerr=errors, **paint)
        top_by_decile.errorbar(np.arange(5, 100, 10), *_columns(deciles, *columns), elinewidth=0.7, **look)
    top_by_decile.sharey(top_by_bin)
    top_by_bin.set_title("the top 20% of tokens, by difficulty")
    top_by_decile.set(
        title="the top 20% of tokens, by position", xlabel="position in the response, %", xlim=(0, 100)
    )
    top_by_bin.set_ylim(0, 1.3 * max(top_by_bin.dataLim.ymax, top_by_decile.dataLim.ymax))
    for axes in (top_by_bin, top_by_decile):
        axes.axhline(100 * _TOP, color=style.GREY, linestyle=":", linewidth=1, zorder=0)
        axes.set_ylabel("selected, % (± s.e.)")
        axes.legend(loc="upper right")
    labels = [s.part.replace(" (", "\n(") + f"\n{s.prompts:,} prompt{'s' * (s.prompts != 1)}" for s in bins]
    for axes in (entropy, proximal_entropy, top_by_bin):
        axes.set_xticks(places, labels, size=7)
        axes.set_xlim(-0.6, len(bins) - 0.4)
    return figure


def _columns(slices: Sequence[Slice], *names: str) -> list[Any]:
    return [np.array([getattr(one, name) for one in slices]) for name in names]
