"""The policy's weights as others need them: whole, under transformers' names, with LoRA merged."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import Tensor, nn

from pepo_rl.model import lora
from pepo_workers.sync.buckets import BUCKET_BYTES, Weight, plan_buckets

if TYPE_CHECKING:
    from pepo_workers.learner.zero import Zero


class Weights:
    def __init__(self, model: nn.Module, dtype: str, lora_alpha: float | None) -> None:
        """Call it before ZeRO 3 shards the parameters, which hides their shapes."""
        parameters = {lora.plain_name(name): parameter for name, parameter in model.named_parameters()}
        adapters = {
            name: tuple(map(parameters.pop, factors)) for name, factors in lora.adapters(parameters).items()
        }
        self._parts = {name: (weight, *adapters.get(name, ())) for name, weight in parameters.items()}
        self._lora_alpha = lora_alpha
        self._transposed = {
            f"{n}.weight" for n, m in model.named_modules() if getattr(m, "fan_in_fan_out", False)
        }
        self.buckets = plan_buckets(((n, tuple(p.shape)) for n, p in parameters.items()), dtype, BUCKET_BYTES)

    def by_bucket(self, zero: "Zero") -> Iterator[list[Tensor]]:
        """One at a time, so that ZeRO 3 never holds the whole model. Every rank must exhaust it."""
        for bucket in self.buckets:
            names = [name for name, _ in bucket]
            with zero.gathered([parameter for name in names for parameter in self._parts[name]]) as temporary:
                tensors = [tensor.clone() if temporary else tensor for tensor in map(self._whole, names)]
            yield tensors

    def by_name(self, zero: "Zero") -> Iterator[Weight]:
        for bucket, tensors in zip(self.buckets, self.by_bucket(zero), strict=True):
            yield from zip((name for name, _ in bucket), tensors, strict=True)

    def _whole(self, name: str) -> Tensor:
        weight, *adapter = (parameter.detach() for parameter in self._parts[name])
        if not adapter:
            return weight
        b, a = adapter
        factors = (a.T, b.T) if name in self._transposed else (b, a)
        return lora.merged(weight, *factors, lora.scale(self._lora_alpha, len(a)))
