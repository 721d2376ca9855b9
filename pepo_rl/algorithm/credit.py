"""From one advantage A per rollout to one advantage Â per token.

Each public function here is a rule, which `credit=` chooses by its name. Its docstring is its help. One that
takes `rollouts` is given the whole step's.
"""

import zlib
from collections.abc import Sequence

import numpy as np
import torch

from pepo_rl.algorithm.proximal import response_entropy, response_weights
from pepo_rl.config.schema import CreditConfig
from pepo_rl.records import Floats, Rollout


def uniform(rollout: Rollout, advantage: float, config: CreditConfig) -> Floats:
    """GRPO: Â_t = A."""
    return np.full(len(rollout.entropies), advantage)


def proximal(rollout: Rollout, advantage: float, config: CreditConfig) -> Floats:
    """PEPO: Â_t = c_t · A for a success, else A."""
    if advantage == 0 or not (rollout.succeeded(config.success_threshold) or config.all_rollouts):
        return uniform(rollout, advantage, config)
    return advantage * response_weights(_tensor(rollout), config.window, config.tau).numpy()


def entropy_bonus(rollout: Rollout, advantage: float, config: CreditConfig) -> Floats:
    """Cheng et al.: Â_t = A + min(0.4 · H_t, |A| / 2)."""
    return advantage + np.minimum(config.bonus_scale * rollout.entropies.astype(float), abs(advantage) / 2)


def top_fraction(
    rollouts: Sequence[Rollout], advantages: Sequence[float], config: CreditConfig
) -> list[Floats]:
    """Wang et al.: Â_t = A where the token's score is in the top fraction of the whole step's, else 0."""
    scores = [_score(rollout, config) for rollout in rollouts]
    pooled = np.concatenate(scores)
    threshold = np.quantile(pooled, 1 - config.fraction)
    scale = len(pooled) / np.count_nonzero(pooled >= threshold) if config.rescale else 1.0
    return [np.where(s >= threshold, scale * a, 0.0) for s, a in zip(scores, advantages, strict=True)]


def clip_cov(rollouts: Sequence[Rollout], advantages: Sequence[float], config: CreditConfig) -> list[Floats]:
    """Cui et al.: Â_t = 0 for a few tokens whose logprob and advantage vary together, else A."""
    lengths = [len(rollout.logprobs) for rollout in rollouts]
    credit = np.repeat(np.array(advantages, float), lengths)
    logprobs = np.concatenate([rollout.logprobs for rollout in rollouts], dtype=float)
    covariance = (credit - credit.mean()) * (logprobs - logprobs.mean())
    candidates = np.flatnonzero((covariance > 1) & (covariance < 5))
    # The step's own tokens seed the draw, so a resumed run and a replay repeat it.
    random = np.random.default_rng(zlib.crc32(np.concatenate([r.response_ids for r in rollouts]).tobytes()))
    credit[random.permutation(candidates)[: max(1, int(0.0002 * len(credit)))]] = 0
    return np.split(credit, np.cumsum(lengths)[:-1])


def _score(rollout: Rollout, config: CreditConfig) -> Floats:
    if config.score == "proximal":
        return response_entropy(_tensor(rollout), config.window, config.tau).numpy()
    return rollout.entropies.astype(float)


def _tensor(rollout: Rollout) -> torch.Tensor:
    return torch.from_numpy(rollout.entropies.astype(float))
