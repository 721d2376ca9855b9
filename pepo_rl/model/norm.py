"""RMSNorm in fewer passes than transformers makes, keeping one activation for the backward pass, not two."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from pepo_rl.model.self_check import noise


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, epsilon: float) -> None:
        super().__init__()
        self.weight = weight
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda or x.dtype != torch.float32:  # torch fuses it only on a GPU
            return nn.functional.rms_norm(x, x.shape[-1:], self.weight, self.epsilon)
        if not (
            x.requires_grad or self.weight.requires_grad
        ):  # decoding has too few rows to pay for autograd
            return _normalised(x, self.weight, self.epsilon)[0]
        return _Normalise.apply(x.flatten(0, -2), self.weight, self.epsilon).view_as(x)


def replace_norms(model: nn.Module) -> None:
    """In place, keeping every parameter and its name. Families differ, so each norm is tried first."""
    for name, module in list(model.named_modules()):
        if isinstance(epsilon := getattr(module, "variance_epsilon", None), float) and _is_plain(
            module, epsilon
        ):
            model.set_submodule(name, RMSNorm(module.get_parameter("weight"), epsilon))


@torch.no_grad()
def _is_plain(norm: nn.Module, epsilon: float) -> bool:
    weights = {name: weight.ndim for name, weight in norm.state_dict().items()}
    if weights != {"weight": 1} or len(inspect.signature(norm.forward).parameters) != 1:
        return False
    weight, *rows = noise(3, len(norm.get_parameter("weight")), seed=0, device=torch.device("cpu"))
    x = torch.stack(rows)[None] + 1
    given = torch.func.functional_call(norm, {"weight": weight}, x)
    return torch.allclose(given, nn.functional.rms_norm(x, weight.shape, weight, epsilon), atol=1e-5)


def _normalised(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    scales = torch.rsqrt(torch.linalg.vector_norm(x, dim=-1, keepdim=True) ** 2 / x.shape[-1] + epsilon)
    return (x * scales).mul_(weight), scales


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, scales = _normalised(x, weight, epsilon)
        ctx.save_for_backward(x, weight, scales)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scales = ctx.saved_tensors
        products = gradient * x
        d_weight = products.T @ scales[:, 0]
        along_x = (products @ weight)[:, None] * scales**2 / x.shape[1]
        d_x = torch.mul(gradient, weight, out=products).addcmul_(x, along_x, value=-1).mul_(scales)
        return d_x, d_weight, None
