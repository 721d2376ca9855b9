"""The transformers engine's caches for a model that `SlotCache` cannot serve: one for each response."""

import copy
from typing import Any

import torch
from torch import Tensor

from pepo_rl.model.architecture import shape_of
from pepo_rl.model.backbone import read, read_on
from pepo_rl.model.loading import body_of
from pepo_workers.engines.transformers.shelf import Past


class SequenceCaches:
    """They are transformers' own. Where the probe found those wrong, each token reads its whole sequence."""

    def __init__(self, model: Any, max_length: int, caches: bool) -> None:
        self._body, self._caches, shape = body_of(model), caches, shape_of(model.config)
        self.slot_bytes = (
            model.dtype.itemsize * shape.cached * len(shape.windows) * max_length + 4 * shape.state
        )
        self._held: dict[int, tuple[Tensor, dict[str, Any]]] = {}  # each slot's ids and cache

    def allocate(self, slots: int) -> None:
        self._held = {}

    def read(self, ids: Tensor) -> Tensor:
        return read(self._body, ids)

    def prefill(self, ids: Tensor, slots: slice, past: Past) -> Tensor:
        hidden = self._extend(slots.start, ids, ids[:0], {})
        for slot in range(slots.start + 1, slots.stop):
            self._held[slot] = copy.deepcopy(self._held[slots.start])
        return hidden

    def copy(self, slot: int, length: int) -> Past:
        """Nothing, as a recurrent layer's cache goes on by only one token at a time."""
        return []

    def decode(self, ids: Tensor, places: list[int]) -> Tensor:
        return torch.stack(
            [self._extend(slot, new, *self._held[slot]) for slot, new in enumerate(ids[:, None])]
        )

    def move(self, source: int, target: int, length: int) -> None:
        self._held[target] = self._held.pop(source)

    def _extend(self, slot: int, new: Tensor, ids: Tensor, cache: dict[str, Any]) -> Tensor:
        ids = torch.cat([ids, new])
        self._held[slot] = ids, cache
        return (read_on(self._body, new, cache) if self._caches else self.read(ids))[-1]
