"""What the analyses measure on one response, and how they average it over many."""

from typing import Any

import numpy as np
import torch

from pepo_rl.algorithm.proximal import response_entropy
from pepo_rl.records import Floats


def proximal(entropies: Floats, window: int, tau: float) -> Floats:
    """e, exactly as training computes it."""
    return response_entropy(torch.from_numpy(entropies.astype(float)), window, tau).numpy()


def windowed(entropies: Floats, window: int) -> Floats:
    """H over the mean of its window, which is mirrored at the ends as e's is."""
    padded = np.pad(entropies.astype(float), window // 2, "reflect")
    return _ratio(entropies, np.convolve(padded, np.ones(window), "valid") / window)


def relative(values: Floats) -> Floats:
    """Each value over the response's mean."""
    return _ratio(values, values.mean(dtype=float))


def by_position(values: Floats, parts: int) -> Floats:
    """The mean over each of `parts` equal stretches. A token that straddles two counts in both, pro rata."""
    length = len(values)
    running = np.concatenate([[0], np.cumsum(values, dtype=float)])
    at_edges = np.interp(np.linspace(0, length, parts + 1), np.arange(length + 1), running)
    return np.diff(at_edges) * parts / length


def _ratio(values: Floats, means: Any) -> Floats:
    """Where all values are 0, each equals its mean."""
    return np.divide(values, means, out=np.ones(len(values)), where=means > 0)


class Tally:
    """Weighted means and their standard errors over prompts, in constant memory.

    The prompt is the unit, as its responses and their tokens are not independent draws.
    """

    def __init__(self) -> None:
        self.prompts, self.weight = 0, 0.0
        self._sums: Any = 0.0

    def add(self, totals: Floats, weight: float) -> None:
        """One prompt's sums, each over `weight` tokens or responses."""
        self.prompts += 1
        self.weight += weight
        self._sums += np.array(np.broadcast_arrays(totals, totals**2, totals * weight, weight**2), float)

    @property
    def mean(self) -> Any:
        return self._sums[0] / self.weight if self.prompts else np.nan

    @property
    def standard_error(self) -> Any:
        """NaN with fewer than two prompts."""
        if self.prompts < 2:
            return self.mean * np.nan
        _, squares, products, squared_weights = self._sums
        residuals = np.maximum(squares - 2 * self.mean * products + self.mean**2 * squared_weights, 0)
        return np.sqrt(residuals * self.prompts / (self.prompts - 1)) / self.weight
