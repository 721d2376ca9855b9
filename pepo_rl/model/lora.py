"""LoRA through peft, and the only module that knows how peft names an adapter's parameters."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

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


def merged(weight: Tensor, b: Tensor, a: Tensor, alpha: float | None) -> Tensor:
    """W + alpha / rank · B · A, summed in fp32 and rounded once."""
    scale = 1.0 if alpha is None else alpha / len(a)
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
