"""Draws a token from each row of logits, for the transformers engine and for vLLM's first model runner.

A row's distribution is inverted at its own random number in [0, 1), so no row depends on the batch.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from pepo_rl.model.token_stats import BITS_PER_NAT, token_stats
from pepo_rl.records import LARGEST_SET, Sampling
from pepo_workers.engines.trace import Report, report
from pepo_workers.specs import EngineSpec

_BLOCK = 128  # words
_FIRST_CANDIDATES = 32  # nearly always reach top-p in a trained model, and cost far less than a sort


def sample(
    logits: Tensor, samplings: Sequence[Sampling], uniforms: Sequence[float], spec: EngineSpec, version: int
) -> tuple[Tensor, Report]:
    """Each row's token. The logits are left as they are."""
    device = logits.device
    temperatures = torch.tensor([s.temperature or 1.0 for s in samplings], dtype=torch.float32, device=device)
    draws = torch.tensor(uniforms, dtype=torch.float64, device=device)
    stats = _, log_normalisers = token_stats(logits, temperatures, spec.entropy_temperature)
    by_sampling = defaultdict(list)
    for row, sampling in enumerate(samplings):
        by_sampling[sampling.temperature, sampling.top_p, sampling.top_k].append(row)
    # For each row: its token, the size of its set, and the set.
    drawn = torch.zeros(len(logits), 2 + LARGEST_SET * spec.masks, dtype=torch.long, device=device)
    for places in by_sampling.values():
        rows, sampling = slice(None) if len(places) == len(logits) else places, samplings[places[0]]
        given = logits[rows], log_normalisers[rows], draws[rows], sampling
        if sampling.temperature and (sampling.top_k or sampling.top_p < 1):
            drawn[rows] = _from_the_top(*given, sampling.top_k or _FIRST_CANDIDATES, drawn.shape[1])
        else:
            drawn[rows, 0] = _from_all(*given)
    sets = (drawn[:, 1], drawn[:, 2:]) if spec.masks else None
    return drawn[:, 0], report(logits, temperatures, stats, drawn[:, 0], sets, version)


def _from_all(logits: Tensor, log_normalisers: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    if sampling.temperature == 0:
        return logits.argmax(1)
    # A block of words first and then a word in it, as a running sum over the vocabulary is slow.
    probabilities = _probabilities(logits, log_normalisers, sampling)
    if spare := -logits.shape[1] % _BLOCK:
        probabilities = pad(probabilities, (0, spare))
    blocks = probabilities.view(len(logits), -1, _BLOCK)
    block, within = _invert(blocks.sum(2), uniforms)
    word, _ = _invert(blocks[torch.arange(len(block), device=block.device), block], within)
    return (block * _BLOCK + word).clamp(max=logits.shape[1] - 1)


def _from_the_top(
    logits: Tensor, log_normalisers: Tensor, uniforms: Tensor, sampling: Sampling, count: int, width: int
) -> Tensor:
    """Among the fewest tokens that reach top-p of what top-k leaves, looking at the best `count` first."""
    top, candidates = logits.topk(min(count, logits.shape[1]))
    ranked = _probabilities(top, log_normalisers, sampling)
    reached = ranked.cumsum(1)
    if sampling.top_p < 1:
        ranked *= reached - ranked < sampling.top_p * (reached[:, -1:] if sampling.top_k else 1)
    tokens = candidates.gather(1, _invert(ranked, uniforms)[0][:, None])
    drawn = torch.cat([tokens, (ranked > 0).sum(1, keepdim=True), candidates[:, : width - 2]], 1)
    drawn = pad(drawn, (0, width - drawn.shape[1]))
    if not sampling.top_k and count < logits.shape[1] and (short := reached[:, -1] < sampling.top_p).any():
        drawn[short] = _from_the_top(
            logits[short], log_normalisers[short], uniforms[short], sampling, _FIRST_CANDIDATES * count, width
        )
    return drawn


def _probabilities(logits: Tensor, log_normalisers: Tensor, sampling: Sampling) -> Tensor:
    offsets = log_normalisers[:, None] * -BITS_PER_NAT
    return torch.add(offsets, logits.float(), alpha=BITS_PER_NAT / sampling.temperature).exp2_()


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The place that each random number falls on, and how far into it, which is uniform again."""
    cumulative = weights.cumsum(1, dtype=torch.float64)  # fp32 would give most of the tail no width at all
    targets = uniforms[:, None].clamp(0, 1 - 1e-15) * cumulative[:, -1:]
    places = torch.searchsorted(cumulative, targets, right=True).clamp(max=weights.shape[1] - 1)
    within = 1 - (cumulative.gather(1, places) - targets) / weights.gather(1, places)
    return places[:, 0], within[:, 0]
