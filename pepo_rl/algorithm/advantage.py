"""From rewards to one advantage A per rollout."""

from collections.abc import Callable

import numpy as np

from pepo_rl.records import Floats, Rollout


def centred(rewards: Floats) -> Floats:
    """Dr. GRPO: r − mean. Equal rewards give exactly 0, which subtracting a rounded mean would not."""
    return np.zeros(len(rewards)) if np.ptp(rewards) == 0 else rewards - rewards.mean()


def standardised(rewards: Floats, epsilon: float = 1e-6) -> Floats:
    """GRPO: (r − mean) / (sample standard deviation + ε)."""
    deviations = centred(rewards)
    return deviations / (rewards.std(ddof=1) + epsilon) if deviations.any() else deviations


def leave_one_out(rewards: Floats) -> Floats:
    """RLOO: r − the mean of the others, which is G / (G − 1) · (r − mean)."""
    return centred(rewards) * len(rewards) / max(len(rewards) - 1, 1)


GROUP_ADVANTAGES: dict[str, Callable[[Floats], Floats]] = {
    "group": standardised,
    "dr_grpo": centred,
    "rloo": leave_one_out,
    "none": np.zeros_like,
    "supervised": np.ones_like,
}


def with_teacher(credit: Floats, rollout: Rollout, weight: float) -> Floats:
    """Distillation: Â_t + λ · (log teacher_t − log q_t)."""
    if rollout.teacher_logprobs is None or rollout.status == "unscored":
        return credit
    return credit + np.float32(weight) * (rollout.teacher_logprobs - rollout.logprobs)


def length_penalty(length: int, max_length: int, buffer: int) -> float:
    """DAPO: 0 until the last `buffer` tokens, then falling to −1."""
    return min(0.0, -(length - (max_length - buffer)) / buffer) if buffer else 0.0
