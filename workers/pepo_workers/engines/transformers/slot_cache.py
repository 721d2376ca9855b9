"""The transformers engine's KV cache: one preallocated slot per running response, written in place."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from pepo_rl.model.loading import body_of
from pepo_workers.engines.transformers.shelf import Past

_ATTENTION = "pepo_slots"

# Keys and values for each call of attention in a pass, in order: [slots, kv heads, capacity, head size].
Layers = Iterator[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Prefill:
    """One sequence. `keep` is given each layer's keys and values, and may put earlier ones before them."""

    keep: Callable[[Tensor, Tensor], tuple[Tensor, Tensor] | None]


@dataclass(frozen=True)
class Decode:
    """One token for each of the first len(positions) slots."""

    layers: Layers
    positions: Tensor
    longest: int
    masks: dict[int | None, Tensor] = field(default_factory=dict)  # additive, by window

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self.masks:
            visible = _visible(self.positions, self.longest, window)[:, None, None]
            self.masks[window] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        return self.masks[window]


class SlotCache:
    def __init__(self, model: Any, max_length: int) -> None:
        model.set_attn_implementation(_ATTENTION)
        self._body, self._max_length = body_of(model), max_length
        self._samples: list[tuple[Tensor, Tensor]] = []  # of one token: layers may differ in their sizes
        self._run(
            torch.zeros(1, dtype=torch.long, device=model.device), lambda *pair: self._samples.append(pair)
        )
        self.slot_bytes = max_length * sum(sample.nbytes for pair in self._samples for sample in pair)
        self._layers: list[tuple[Tensor, Tensor]] = []

    def allocate(self, slots: int) -> None:
        def room(sample: Tensor) -> Tensor:
            return sample.new_zeros(slots, sample.shape[1], self._max_length, sample.shape[3])

        self._layers = [(room(key), room(value)) for key, value in self._samples]

    def read(self, ids: Tensor) -> Tensor:
        """Every token's final hidden state. Nothing is kept."""
        return self._run(ids, lambda *_: None)

    def prefill(self, ids: Tensor, slots: slice, past: Past) -> Tensor:
        """The last token's hidden state. Each of these slots gets `past`, and then the sequence."""
        layers, earlier = iter(self._layers), iter(past)

        def keep(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            if past:
                key, value = torch.cat([next(earlier), key], 2), torch.cat([next(earlier), value], 2)
            keys, values = next(layers)
            keys[slots, :, : key.shape[2]], values[slots, :, : key.shape[2]] = key, value
            return key, value

        return self._run(ids, keep, past[0].shape[2] if past else 0)[-1]

    def copy(self, slot: int, length: int) -> Past:
        return [cache[slot : slot + 1, :, :length].clone() for cache in chain.from_iterable(self._layers)]

    def decode(self, ids: Tensor, places: list[int]) -> Tensor:
        """Takes one more token for each of the first slots, and gives their hidden states."""
        positions = torch.tensor(places, device=ids.device)
        phase = Decode(iter(self._layers), positions, max(places) + 1)
        output = self._body(
            input_ids=ids[:, None], position_ids=positions[:, None], use_cache=False, phase=phase
        )
        return output.last_hidden_state[:, 0]

    def move(self, source: int, target: int, length: int) -> None:
        for cache in chain.from_iterable(self._layers):
            cache[target, :, :length] = cache[source, :, :length]

    def _run(self, ids: Tensor, keep: Callable[..., Any], start: int = 0) -> Tensor:
        positions = torch.arange(start, start + len(ids), device=ids.device)
        output = self._body(
            input_ids=ids[None], position_ids=positions[None], use_cache=False, phase=Prefill(keep)
        )
        return output.last_hidden_state[0]


def _attend(
    module: Any,
    query: Tensor,  # [batch, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    phase: Prefill | Decode,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if isinstance(phase, Prefill):
        key, value = phase.keep(key, value) or (key, value)
        length, start, mask = key.shape[2], key.shape[2] - query.shape[2], None
        if start or (sliding_window and length > sliding_window):
            mask = _visible(torch.arange(start, length, device=query.device), length, sliding_window)
        output = scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scaling, enable_gqa=True
        )
        return output.transpose(1, 2), None

    batch, heads, _tokens, size = query.shape
    keys, values = (cache[:batch, :, : phase.longest] for cache in next(phase.layers))
    rows = torch.arange(batch, device=query.device)
    keys[rows, :, phase.positions], values[rows, :, phase.positions] = key[:, :, 0], value[:, :, 0]
    mask = phase.mask(sliding_window, query.dtype)
    # Heads that share a key head pose as its queries, so the cache is read once and never repeated.
    grouped = query.reshape(batch, key.shape[1], -1, size)
    output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scaling)
    return output.reshape(batch, 1, heads, -1), None


def _visible(positions: Tensor, length: int, window: int | None) -> Tensor:
    distance = positions[:, None] - torch.arange(length, device=positions.device)
    return (distance >= 0) & (distance < (window or length))


AttentionInterface.register(_ATTENTION, _attend)
