"""Measures a learner's device: its matrix peak, which MFU is a share of, and its link to the other ranks."""

import time
from collections.abc import Callable
from functools import cache

import torch
import torch.distributed as dist

from pepo_rl.model.products import project

_LONG_ENOUGH = 0.005  # seconds of one product, beside which its launch does not count
_REDUCED = 1 << 24  # elements


@cache
def matrix_peak(
    device: torch.device, dtype: torch.dtype, clock: Callable[[], float] = time.perf_counter
) -> float:
    """FLOP/s: the best of many square products, as the first ones meet a cold device."""
    if device.type == "cpu":  # most emulate bf16, slowly
        dtype = torch.float32
    for size in (1024, 2048, 4096, 8192):
        a, b = torch.randn(2, size, size, dtype=dtype, device=device)
        best = float("inf")
        for _ in range(40):
            began = clock()
            project(a, b)[0, 0].item()  # reading a value waits for the device
            best = min(best, clock() - began)
        if best > _LONG_ENOUGH:
            break
    return 2 * size**3 / best


def reduction_bandwidth(device: torch.device) -> float:
    """Bytes of an fp32 gradient that the ranks sum in a second. Every rank must call it."""
    gradient, best = torch.zeros(_REDUCED, device=device), float("inf")
    for _ in range(3):  # the first also waits for the slowest rank to arrive
        began = time.perf_counter()
        dist.all_reduce(gradient)
        gradient[0].item()
        best = min(best, time.perf_counter() - began)
    return gradient.nbytes / best
