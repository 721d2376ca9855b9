"""How H, H relative to its window's mean, and e depend on a token's place in its response."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from pepo_rl.config.schema import CreditConfig
from pepo_rl.records import Floats
from pepo_rl.reports.analyses import style
from pepo_rl.reports.analyses.measures import Tally, by_position, proximal, relative, windowed
from pepo_rl.reports.analyses.saved import Step

_PARTS = 50
_WINDOWS = (31, 51, 101)
_TITLES = {"H": "entropy H", "windowed": "H over its window's mean", "e": "proximal entropy e"}


@dataclass(frozen=True)
class Stretch:
    """One measure, over one stretch of the responses."""

    measure: str  # H, windowed or e
    window: int | None
    from_percent: int
    to_percent: int
    deviation_percent: float  # from the response's own mean, averaged over responses
    standard_error: float  # over prompts


def measure(steps: Iterable[Step], credit: CreditConfig) -> list[Stretch]:
    windows = sorted({*_WINDOWS, credit.window})
    tallies: dict[tuple[str, int | None], Tally] = defaultdict(Tally)
    for step in steps:
        for group in step:
            profiles = [_profiles(rollout.entropies, windows, credit.tau) for rollout in group]
            for key in profiles[0]:
                tallies[key].add(np.sum([profile[key] for profile in profiles], axis=0), len(group))
    return [
        Stretch(name, window, 100 * part // _PARTS, 100 * (part + 1) // _PARTS, float(mean), float(error))
        for (name, window), tally in tallies.items()
        for part, (mean, error) in enumerate(zip(tally.mean, tally.standard_error, strict=True))
    ]


def _profiles(entropies: Floats, windows: list[int], tau: float) -> dict[tuple[str, int | None], Floats]:
    measures: dict[tuple[str, int | None], Floats] = {("H", None): entropies}
    measures |= {("windowed", window): windowed(entropies, window) for window in windows}
    measures |= {("e", window): proximal(entropies, window, tau) for window in windows}
    return {key: 100 * (by_position(relative(values), _PARTS) - 1) for key, values in measures.items()}


def draw(stretches: list[Stretch]) -> Figure:
    figure = Figure(figsize=(style.WIDTH, 2.5), layout="constrained")
    panels = figure.subplots(1, len(_TITLES), sharey=True, gridspec_kw={"wspace": 0.06})
    for axes, (name, title) in zip(panels, _TITLES.items(), strict=True):
        own = [stretch for stretch in stretches if stretch.measure == name]
        axes.axhline(0, color="#BBBBBB", linewidth=0.6)
        for index, window in enumerate(dict.fromkeys(stretch.window for stretch in own)):
            middle, mean, error = np.transpose(
                [
                    ((s.from_percent + s.to_percent) / 2, s.deviation_percent, s.standard_error)
                    for s in own
                    if s.window == window
                ]
            )
            look = style.series(index) | {"marker": ""} if window else {"color": "black"}
            axes.plot(middle, mean, label=f"W = {window}", **look)
            axes.fill_between(middle, mean - error, mean + error, color=look["color"], alpha=0.2, linewidth=0)
        axes.set(title=title, xlabel="position in the response, %", xlim=(0, 100))
    panels[0].set_ylabel("deviation from the response's\nmean, % (± s.e.)")
    panels[-1].legend()
    return figure
