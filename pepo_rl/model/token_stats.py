"""Exact entropy and log-normaliser of each row of logits, for the sampler and for the learner's head."""

import math
from functools import cache, partial

import torch
from torch import Tensor

from pepo_rl.model.self_check import noise, passes

BITS_PER_NAT = 1 / math.log(2)  # torch's exp2 is faster than its exp on some CPUs
# Log-weights, in bits, are raised to this. It adds nothing to a sum of at least 1, yet keeps −inf × 0 out of
# the entropy, and keeps out subnormal numbers, on which CPUs are slow.
FLOOR = -80.0


@torch.no_grad()
def token_stats(logits: Tensor, temperatures: Tensor, entropy_temperature: float) -> tuple[Tensor, Tensor]:
    """[B, V], [B] → fp32 entropies of logits / entropy_temperature, and logsumexp(logits / temperatures).

    A temperature of 0 marks a greedy row, and counts as 1.
    """
    if logits.is_cuda and kernel_works(logits.device):
        from pepo_rl.model import kernels

        return kernels.token_stats(logits, temperatures, entropy_temperature)
    return plain_token_stats(logits, temperatures, entropy_temperature)


def warm_up(device: torch.device | str) -> None:
    """Compiles and checks the kernel now, which syncs the device, rather than in the first decode step."""
    token_stats(torch.zeros(1, 16, device=device), torch.ones(1, device=device), 1.0)


def tile_rows(logits: Tensor) -> int:
    """How many rows to work on at once: what stays in a CPU's cache, or 32 MiB of fp32 on a GPU."""
    elements = 2**23 if logits.is_cuda else 2**18 * torch.get_num_threads()
    return max(1, min(len(logits), elements // logits.shape[1]))


def plain_token_stats(
    logits: Tensor, temperatures: Tensor | None, entropy_temperature: float
) -> tuple[Tensor, Tensor]:
    """Without `temperatures`, both results are at `entropy_temperature` and share one exponential."""
    step = tile_rows(logits)
    scratch = logits.new_empty(2, step, logits.shape[1], dtype=torch.float32)
    peaks, totals, moments, sampled_totals = scratch.new_empty(4, len(logits))
    if temperatures is not None:
        temperatures = torch.where(temperatures == 0, 1.0, temperatures.float())
        scales = BITS_PER_NAT / temperatures[:, None]
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        tile = logits[rows]
        shifted, weights = scratch[:, : len(tile)]
        if tile.dtype != torch.float32:
            tile = shifted.copy_(tile)
        torch.sub(tile, torch.amax(tile, 1, out=peaks[rows])[:, None], out=shifted)
        if temperatures is not None:
            torch.sum(torch.mul(shifted, scales[rows], out=weights).exp2_(), 1, out=sampled_totals[rows])
        shifted.mul_(BITS_PER_NAT / entropy_temperature).clamp_(min=FLOOR)
        torch.sum(torch.exp2(shifted, out=weights), 1, out=totals[rows])
        torch.sum(weights.mul_(shifted), 1, out=moments[rows])
    entropies = totals.log() - moments / totals / BITS_PER_NAT
    if temperatures is None:
        return entropies, peaks / entropy_temperature + totals.log()
    return entropies, peaks / temperatures + sampled_totals.log()


@cache
def kernel_works(device: torch.device) -> bool:
    return passes("The Triton kernel for token statistics", partial(_compare, device))


def _compare(device: torch.device) -> None:
    from pepo_rl.model import kernels

    temperatures = torch.tensor([0.0, 0.6, 1.3], dtype=torch.float32, device=device)
    for dtype in (torch.float32, torch.bfloat16):
        logits = 4 * noise(3, 20_000, seed=0, device=device, dtype=dtype)
        logits[1, :10_000] = -torch.inf
        for arguments in ((logits, temperatures, 0.8), (logits, None, 0.8)):
            expected = plain_token_stats(*arguments)
            torch.testing.assert_close(kernels.token_stats(*arguments), expected, atol=1e-4, rtol=0)
