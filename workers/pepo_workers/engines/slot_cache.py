"""The transformers engine's KV cache: one preallocated slot per running response, written in place."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

ATTENTION = "pepo_slots"


@dataclass(frozen=True)
class Prefill:
    """One sequence, whose keys and values go to each of these slots."""

    cache: Tensor | None  # [layers, 2, slots, kv heads, capacity, head size]
    slots: slice


@dataclass(frozen=True)
class Decode:
    """One token for each of the first len(positions) slots."""

    cache: Tensor
    positions: Tensor
    longest: int


def _attend(
    module: Any,
    query: Tensor,  # [batch, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    phase: Prefill | Decode,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if isinstance(phase, Prefill):
        length = query.shape[2]
        if phase.cache is not None:
            keys, values = phase.cache[module.layer_idx, :, phase.slots, :, :length]
            keys[:], values[:] = key, value
        mask = None
        if sliding_window and length > sliding_window:
            mask = _visible(torch.arange(length, device=query.device), length, sliding_window)
        output = scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scaling, enable_gqa=True
        )
        return output.transpose(1, 2), None

    batch, heads, _tokens, size = query.shape
    keys, values = phase.cache[module.layer_idx, :, :batch, :, : phase.longest]
    rows = torch.arange(batch, device=query.device)
    keys[rows, :, phase.positions], values[rows, :, phase.positions] = key[:, :, 0], value[:, :, 0]
    mask = _visible(phase.positions, phase.longest, sliding_window)[:, None, None]
    # Heads that share a key head pose as its queries, so the cache is read once and never repeated.
    grouped = query.reshape(batch, key.shape[1], -1, size)
    output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scaling)
    return output.reshape(batch, 1, heads, size), None


def _visible(positions: Tensor, length: int, window: int | None) -> Tensor:
    distance = positions[:, None] - torch.arange(length, device=positions.device)
    return (distance >= 0) & (distance < (window or length))


AttentionInterface.register(ATTENTION, _attend)
