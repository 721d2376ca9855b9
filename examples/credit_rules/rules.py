"""Our readings of two papers that we know only in outline."""

from itertools import groupby

import numpy as np


def surprisal_band(rollout, advantage, low, high):
    """After arXiv 2606.31575: Â = A where low ≤ −log q / H ≤ high. Both must be at one temperature."""
    surprisal = -rollout.logprobs
    kept = (low * rollout.entropies <= surprisal) & (surprisal <= high * rollout.entropies)
    return advantage * kept, {"kept": kept.mean()}


def entropy_and_progress(rollouts, advantages, reference_logprobs, gamma, eta):
    """After EP-GRPO, arXiv 2605.04960: Â = sigmoid(γ · z(H)) · A + η · z_b(d · (log q − log p_initial))."""
    credit = []
    for _, members in groupby(
        zip(rollouts, advantages, reference_logprobs, strict=True), lambda m: m[0].group
    ):
        group, own, references = zip(*members, strict=True)
        lengths = [len(rollout.entropies) for rollout in group]
        directions = np.sign(own) if any(own) else [1 if rollout.succeeded() else -1 for rollout in group]
        moved = np.concatenate([rollout.logprobs for rollout in group]) - np.concatenate(references)
        progress = np.repeat(directions, lengths) * moved
        buckets = np.concatenate([bucket(rollout.entropies) for rollout in group])
        for number in np.unique(buckets):
            progress[buckets == number] = z(progress[buckets == number])
        gate = 1 / (1 + np.exp(-gamma * z(np.concatenate([rollout.entropies for rollout in group]))))
        credit += np.split(gate * np.repeat(own, lengths) + eta * progress, np.cumsum(lengths)[:-1])
    return credit


def bucket(entropies):
    """Which tenth of the response's total entropy each token falls in."""
    return np.minimum(10 * entropies.cumsum() / max(entropies.sum(), 1e-9), 9).astype(int)


def z(values):
    """Until the policy moves, the differences are rounding errors, which this floor keeps small."""
    return (values - values.mean()) / max(values.std(), 1e-3)
