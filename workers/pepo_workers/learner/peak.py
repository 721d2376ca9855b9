"""The device's measured matrix peak, which model FLOP utilisation is a share of."""

import time
from collections.abc import Callable
from functools import cache

import torch


@cache
def matrix_peak(
    device: torch.device, dtype: torch.dtype, clock: Callable[[], float] = time.perf_counter
) -> float:
    """FLOP/s: the best of many square products, as the first ones meet a cold device."""
    # Most CPUs emulate bf16, slowly.
    size, dtype = (8192, dtype) if device.type == "cuda" else (1024, torch.float32)
    a, b, product = torch.randn(3, size, size, dtype=dtype, device=device)
    best = float("inf")
    for _ in range(40):
        began = clock()
        torch.mm(a, b, out=product)[0, 0].item()  # reading a value waits for the device
        best = min(best, clock() - began)
    return 2 * size**3 / best
