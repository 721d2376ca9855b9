"""From token advantages to a loss. Everything here is a sum: 1 / N is applied just before the update."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pepo_rl.config import LossConfig

_CLIP_RANGES = {"ppo": (0.2, 0.28), "gspo": (3e-4, 4e-4), "cispo": (1.0, 0.28)}
_MAX_LOG_RATIO = 60.0  # exp of more overflows fp32, whose inf · 0 makes a clipped token's gradient NaN


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, lengths: Sequence[int], config: LossConfig
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether its ratio was clipped. `lengths` splits the tokens into responses."""
    low, high = _CLIP_RANGES[config.objective]
    low = low if config.clip_low is None else config.clip_low
    high = high if config.clip_high is None else config.clip_high

    log_ratio = logprobs - old_logprobs
    if config.objective == "gspo":
        log_ratio = _response_means(log_ratio.detach(), lengths) + (logprobs - logprobs.detach())
    ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()

    if config.objective == "cispo":
        bounded = ratio.clamp(max=1 + high)
    else:  # min(ρ · Â, clip(ρ) · Â) bounds ρ above for Â > 0, and below for Â < 0
        bounded = torch.where(advantages > 0, ratio.clamp(max=1 + high), ratio.clamp(min=1 - low))
    if config.dual_clip is not None:
        bounded = torch.where(advantages < 0, bounded.clamp(max=config.dual_clip), bounded)

    gain = bounded.detach() * logprobs if config.objective == "cispo" else bounded
    return -advantages * gain, (bounded != ratio) & (advantages != 0)


def importance_weights(anchor_logprobs: Tensor, engine_logprobs: Tensor, cap: float) -> Tensor:
    """Corrects for tokens that the engine sampled when the ratio starts from the learner."""
    return (anchor_logprobs - engine_logprobs).exp().clamp(max=cap)


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's estimate of KL(policy ‖ reference) from sampled tokens."""
    log_ratio = (reference_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def denominator(lengths: Sequence[int], max_length: int, config: LossConfig) -> int:
    """N for an update whose responses have these lengths, those with no advantage included."""
    if config.denominator == "tokens":
        return sum(lengths)
    return len(lengths) * (max_length if config.denominator == "max_length" else 1)


def _response_means(values: Tensor, lengths: Sequence[int]) -> Tensor:
    if not len(values):
        return values
    return torch.cat([part.mean().expand_as(part) for part in values.split(list(lengths))])
