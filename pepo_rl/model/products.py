"""Matrix products in fp32 on a CPU, by the faster of the two libraries that torch ships.

torch gives them all to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is twice as fast there.
The choice goes by the processor and the shapes, never by a timing, so that a run repeats exactly.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
)
_LEAST_PRODUCTS = 1 << 20  # below this, oneDNN's call costs more than it saves


def project(rows: Tensor, weight: Tensor) -> Tensor:
    """[N, K], [M, K] → [N, M], with no gradient."""
    if uses_onednn(rows) and len(rows) * weight.numel() >= _LEAST_PRODUCTS:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")  # noqa: SLF001
    return rows @ weight.T


def uses_onednn(tensor: Tensor) -> bool:
    return ONEDNN and not tensor.is_cuda and tensor.dtype == torch.float32


def replace_linears(model: nn.Module) -> None:
    """In place, keeping every parameter and its name."""
    for module in model.modules() if ONEDNN else ():
        if type(module) is nn.Linear:
            module.__class__ = _Linear


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not uses_onednn(input):
            return super().forward(input)
        rows = input.reshape(-1, self.in_features)
        differentiates = torch.is_grad_enabled() and (rows.requires_grad or self.weight.requires_grad)
        product = (_Project.apply if differentiates else project)(rows, self.weight)
        return (product if self.bias is None else product + self.bias).view(
            *input.shape[:-1], self.out_features
        )


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return project(rows, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        d_rows = project(gradient, weight.T) if ctx.needs_input_grad[0] else None
        return d_rows, None if rows is None else weight_gradient(gradient, rows)


def weight_gradient(gradient: Tensor, rows: Tensor) -> Tensor:
    """[N, M], [N, K] → [M, K]. oneDNN copies a transposed first operand, so that is the narrower one."""
    if gradient.shape[1] <= rows.shape[1]:
        return project(gradient.T, rows.T)
    return project(rows.T, gradient.T).T.contiguous()
