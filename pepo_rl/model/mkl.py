"""Avoids a race in the MKL that torch's CPU maths uses (pytorch/pytorch#188792)."""

import torch

_FUNCTIONS = (torch.cos, torch.sin, torch.exp, torch.log, torch.log2, torch.sqrt, torch.tanh, torch.erf)


def choose_mkl_kernels() -> None:
    """MKL picks each function's kernel at its first call. If several threads make that call at once, one
    may get a kernel that is wrong by 1e-4. A tensor of one element is worked on by one thread.
    """
    for dtype in (torch.float32, torch.float64):
        for function in _FUNCTIONS:
            function(torch.ones(1, dtype=dtype, device="cpu"))
