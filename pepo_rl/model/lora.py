"""LoRA through peft, and the only module that knows how peft names an adapter's parameters."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pepo_rl.errors import UserError

_B, _A = ".lora_B.default.weight", ".lora_A.default.weight"


def adaptable(model: Any) -> dict[str, Any]:
    """Every linear layer but the head. Experts, which are stacked in one tensor, are none."""
    head = model.get_output_embeddings()
    layers = ((name, layer) for name, layer in model.named_modules() if layer is not head)
    return {name: layer for name, layer in layers if type(layer) in (nn.Linear, Conv1D)}


def pattern(layers: Iterable[str]) -> str:
    """Names exactly these layers. peft would also match a list's names in other parts of a model."""
    return "|".join(map(re.escape, layers))


def scale(alpha: float | None, rank: int) -> float:
    return 1.0 if alpha is None else alpha / rank


def add_adapters(model: nn.Module, rank: int, alpha: float | None, seed: int) -> None:
    """In place. All other weights are frozen."""
    from peft import LoraConfig, inject_adapter_in_model

    targets = pattern(adaptable(model))
    config = LoraConfig(r=rank, lora_alpha=rank if alpha is None else alpha, target_modules=targets)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            inject_adapter_in_model(config, model)
        except ValueError as error:
            raise UserError(f"learner.lora_rank: peft cannot adapt this model: {error!s:.200}") from error


@contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    """Not by peft's own switch, which also freezes the adapters behind DeepSpeed's back."""
    layers = [vars(module) for module in model.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer["_disable_adapters"] = True
    try:
        yield
    finally:
        for layer in layers:
            layer["_disable_adapters"] = False


def plain_name(name: str) -> str:
    """A parameter's name in the model without adapters."""
    return name.replace(".base_layer.", ".")


def adapters(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """For each adapted weight's plain name, the names of its B and A."""
    layers = (name.removesuffix(_A) for name in names if name.endswith(_A))
    return {f"{layer}.weight": (layer + _B, layer + _A) for layer in layers}


def merged(weight: Tensor, b: Tensor, a: Tensor, scale: float) -> Tensor:
    """W + scale · B · A, summed in fp32 and rounded once."""
    exact = torch.addmm(weight.float(), b.float(), a.float(), alpha=scale)
    return _rounded_stochastically(exact) if weight.dtype == torch.bfloat16 else exact


def _rounded_stochastically(exact: Tensor) -> Tensor:
    """To bf16, without bias. An update is far below a weight's last bit, so the nearest value is the old one.

    The noise is a hash of each element's place: the same at every sync, on every device and in an export.
    """
    noise = torch.arange(exact.numel(), dtype=torch.int32, device=exact.device).view_as(exact)
    for odd in (0x2545F491, 0x5BD1E995, 0x27D4EB2F):
        noise.mul_(odd)
        noise ^= (noise >> 15) & 0x1FFFF
    bits = (exact.view(torch.int32) + (noise & 0xFFFF)) & -0x10000  # bf16 is the upper half of fp32
    return bits.view(torch.float32).bfloat16()
