"""The built-in objectives. Like a user's, each takes one response's [T] tensors by name, and returns each
token's loss. Everything here is a sum: 1 / N is applied just before the update.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from pepo_rl.config.schema import LossConfig

Losses: TypeAlias = tuple[Tensor, dict[str, Tensor]]  # with the tokens that were `clipped`

_MAX_LOG_RATIO = 60.0  # exp of more overflows fp32, whose inf · 0 makes a clipped token's gradient NaN


def ppo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float | Tensor = 0.2,
    clip_high: float | Tensor = 0.28,
    dual_clip: float | None = None,
) -> Losses:
    """−min(ρ · Â, clip(ρ) · Â), which bounds ρ above for Â > 0, and below for Â < 0."""
    ratio = _ratio(logprobs - old_logprobs)
    bounded = torch.where(advantages > 0, ratio.clamp(max=1 + clip_high), ratio.clamp(min=1 - clip_low))
    bounded = _dual_clipped(bounded, advantages, dual_clip)
    return -advantages * bounded, {"clipped": bounded != ratio}


def gspo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
    dual_clip: float | None = None,
) -> Losses:
    """PPO on the response's mean log-ratio, with each token's own gradient."""
    log_ratio = (logprobs - old_logprobs).detach().mean() + (logprobs - logprobs.detach())
    return ppo(log_ratio, torch.zeros_like(log_ratio), advantages, clip_low, clip_high, dual_clip)


def cispo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_high: float = 0.28,
    dual_clip: float | None = None,
) -> Losses:
    """−stopgrad(min(ρ, 1 + ε)) · Â · log p."""
    ratio = _ratio(logprobs - old_logprobs).detach()
    bounded = _dual_clipped(ratio.clamp(max=1 + clip_high), advantages, dual_clip)
    return -advantages * (bounded * logprobs), {"clipped": bounded != ratio}


def sapo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Losses:
    """A sigmoid gate in place of the clip."""
    tau = torch.where(advantages > 0, 1.0, 1.05)
    return -4 / tau * torch.sigmoid(tau * (_ratio(logprobs - old_logprobs) - 1)) * advantages, {}


def dppo(logprobs: Tensor, engine_logprobs: Tensor, advantages: Tensor) -> Losses:
    """−stopgrad(p / q) · Â · log p, and 0 once p has moved more than 0.2 from q in Â's direction."""
    moved = (logprobs.exp() - engine_logprobs.exp()) * advantages.sign() > 0.2
    weights = _ratio(logprobs - engine_logprobs).detach() * ~moved
    return -weights * advantages * logprobs, {"clipped": moved}


def archer(
    logprobs: Tensor, old_logprobs: Tensor, reference_logprobs: Tensor, advantages: Tensor, entropies: Tensor
) -> Losses:
    """A wide clip for the response's most uncertain fifth; a narrow one, and a KL term, for the rest."""
    uncertain = entropies > entropies.double().quantile(0.8)
    clip = torch.where(uncertain, 0.5, 0.2)
    losses, clipped = ppo(logprobs, old_logprobs, advantages, clip, clip, dual_clip=10)
    return losses + 0.001 * k3(logprobs, reference_logprobs) * ~uncertain, clipped


def cross_entropy(logprobs: Tensor) -> Losses:
    return -logprobs, {}


OBJECTIVES: dict[str, Callable[..., Losses]] = {
    "ppo": ppo,
    "gspo": gspo,
    "cispo": cispo,
    "sapo": sapo,
    "dppo": dppo,
    "archer": archer,
}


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


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


def _dual_clipped(ratio: Tensor, advantages: Tensor, cap: float | None) -> Tensor:
    return ratio if cap is None else torch.where(advantages < 0, ratio.clamp(max=cap), ratio)
