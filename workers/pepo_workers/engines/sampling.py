"""The transformers engine's sampler."""

import torch
from torch import Tensor

from pepo_rl.records import Sampling


def sample_tokens(logits: Tensor, sampling: Sampling, uniforms: Tensor) -> Tensor:
    """Inverts each row's distribution at its own random number in [0, 1), so no row depends on the batch."""
    if sampling.temperature == 0:
        return logits.argmax(1)
    probabilities = (logits.float() / sampling.temperature).softmax(1)
    if not sampling.top_k and sampling.top_p == 1:
        return _invert(probabilities, uniforms)[:, 0]
    ranked, tokens = probabilities.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]))
    if sampling.top_p < 1:  # the fewest tokens that reach top-p of what top-k left
        reached = ranked.cumsum(1)
        ranked = ranked * (reached - ranked < sampling.top_p * reached[:, -1:])
    return tokens.gather(1, _invert(ranked, uniforms))[:, 0]


def _invert(weights: Tensor, uniforms: Tensor) -> Tensor:
    cumulative = weights.cumsum(1, dtype=torch.float64)  # fp32 would give most of the tail no width at all
    places = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    return places.clamp(max=weights.shape[1] - 1)
