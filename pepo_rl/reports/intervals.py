"""Means over seeds, and differences between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import fmean, stdev, variance

from scipy.special import stdtrit


@dataclass(frozen=True)
class Spread:
    mean: float
    sd: float | None  # the sample's; None for one run


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float | None  # of its 95% interval; None where a side has one run, or neither varies
    high: float | None


def spread(values: Sequence[float]) -> Spread:
    return Spread(fmean(values), stdev(values) if len(values) > 1 else None)


def difference(values: Sequence[float], baseline: Sequence[float]) -> Difference:
    """Welch's interval, which assumes neither equal variances nor the same seeds."""
    mean, sides = fmean(values) - fmean(baseline), (values, baseline)
    if min(map(len, sides)) < 2 or not any(map(variance, sides)):
        return Difference(mean, None, None)
    errors = [variance(side) / len(side) for side in sides]
    freedom = sum(errors) ** 2 / sum(e**2 / (len(side) - 1) for e, side in zip(errors, sides, strict=True))
    margin = float(stdtrit(freedom, 0.975)) * sqrt(sum(errors))
    return Difference(mean, mean - margin, mean + margin)
