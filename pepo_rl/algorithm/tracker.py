"""SPO's value tracker (Xu and Ding): Beta counts per prompt, in place of a group's mean."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pepo_rl.algorithm.advantage import standardised
from pepo_rl.records import Floats

Indices = NDArray[np.int64]


@dataclass
class Tracker:
    alpha: Floats
    beta: Floats

    @classmethod
    def from_first_pass(cls, successes: Floats, rollouts: Floats | int) -> Tracker:
        """`successes` out of `rollouts` for each prompt, under the initial policy."""
        value = (successes + 0.5) / (rollouts + 1)
        strength = np.where(rollouts, 8.0, 1.0)  # 1 / (1 − 0.875), where the fastest forgetting settles
        return cls(strength * value, strength * (1 - value))

    @property
    def values(self) -> Floats:
        return self.alpha / (self.alpha + self.beta)

    def advantages(self, prompts: Indices, rewards: Floats) -> Floats:
        """r − v, standardised over the step."""
        return standardised(rewards - self.values[prompts], epsilon=1e-8)

    def update(self, prompts: Indices, rewards: Floats, forgetting: Floats | float) -> None:
        self.alpha[prompts] = forgetting * self.alpha[prompts] + rewards
        self.beta[prompts] = forgetting * self.beta[prompts] + 1 - rewards

    def draw(self, count: int, seed: int, source_weights: Floats) -> Indices:
        """Without replacement, favouring prompts whose outcome is least certain."""
        values = self.values
        weights = (np.sqrt(values * (1 - values)) + 0.05) * source_weights
        generator = np.random.default_rng(seed)
        chosen = generator.choice(len(weights), count, replace=False, p=weights / weights.sum())
        return generator.permutation(chosen)  # heavy prompts come out first, and order decides the update


def adaptive_forgetting(drift: Floats) -> Floats:
    """ρ from D, the mean absolute change in the logprobs of the prompt's previous response."""
    return np.clip(2 ** (-drift / 0.06), 0.875, 0.96)
