"""LoRA through peft, and the only module that knows how peft names an adapter's parameters."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_B, _A = ".lora_B.default.weight", ".lora_A.default.weight"


def add_adapters(model: nn.Module, rank: int, alpha: float | None, seed: int) -> None:
    """In place, on every linear layer but the head. All other weights are frozen."""
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=rank, lora_alpha=rank if alpha is None else alpha, target_modules="all-linear")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        inject_adapter_in_model(config, model)


def plain_name(name: str) -> str:
    """A parameter's name in the model without adapters."""
    return name.replace(".base_layer.", ".")


def adapters(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """For each adapted weight's plain name, the names of its B and A."""
    layers = (name.removesuffix(_A) for name in names if name.endswith(_A))
    return {f"{layer}.weight": (layer + _B, layer + _A) for layer in layers}


def merged(weight: Tensor, b: Tensor, a: Tensor, alpha: float | None) -> Tensor:
    """W + alpha / rank · B · A, summed in fp32 and rounded once."""
    scale = 1.0 if alpha is None else alpha / len(a)
    return torch.addmm(weight.float(), b.float(), a.float(), alpha=scale).to(weight.dtype)
