"""The policy's weights as others need them: whole, under transformers' names, with LoRA merged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pepo_workers.learner.zero import Zero
from pepo_workers.specs import Bucket


@dataclass(frozen=True)
class Source:
    shape: tuple[int, ...]
    parameters: tuple[nn.Parameter, ...]  # the weight, then LoRA's B and A where it has them
    scale: float = 0.0

    def merged(self) -> Tensor:
        weight, *adapter = (parameter.detach() for parameter in self.parameters)
        if not adapter:
            return weight
        return torch.addmm(weight.float(), *(part.float() for part in adapter), alpha=self.scale).to(
            weight.dtype
        )


def weight_sources(model: nn.Module) -> dict[str, Source]:
    """Call it before ZeRO 3 shards the parameters, which hides their shapes."""
    sources = {}
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            continue
        source = Source(tuple(parameter.shape), (parameter,))
        if name.endswith(".base_layer.weight"):
            layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
            adapter = (
                layer.get_parameter("lora_B.default.weight"),
                layer.get_parameter("lora_A.default.weight"),
            )
            source = Source(source.shape, (parameter, *adapter), vars(layer)["scaling"]["default"])
        sources[name.replace(".base_layer.", ".")] = source
    return sources


def gather_buckets(
    zero: Zero, sources: dict[str, Source], buckets: Sequence[Bucket]
) -> Iterator[list[Tensor]]:
    """One bucket at a time, so that ZeRO 3 never holds the whole model. Every rank must exhaust it."""
    for bucket in buckets:
        chosen = [sources[name] for name, _ in bucket]
        with zero.gathered([parameter for source in chosen for parameter in source.parameters]) as temporary:
            tensors = [source.merged().clone() if temporary else source.merged() for source in chosen]
        yield tensors
