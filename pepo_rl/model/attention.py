"""Causal attention over a packed row, in which each response also sees its prompt.

A segment's keys are its prompt's followed by its own, so its queries are the last of its keys' positions:
causality is aligned to the bottom right, as it is in FlashAttention 2.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from pepo_rl.model.self_check import noise, passes
from pepo_rl.records import Ids


class Layout:
    """A row's segments as the kernels want them, built once for all layers."""

    def __init__(self, segments: Ids, device: torch.device) -> None:
        lengths, prompt_starts, prompt_lengths = segments.T
        self.query_lengths: list[int] = lengths.tolist()
        self.key_lengths: list[int] = (prompt_lengths + lengths).tolist()
        query_edges, key_edges = np.cumsum([0, *self.query_lengths]), np.cumsum([0, *self.key_lengths])
        spans = zip(prompt_starts, prompt_starts + prompt_lengths, query_edges, query_edges[1:], strict=False)
        keys = np.concatenate([np.r_[a:b, c:d] for a, b, c, d in spans])
        self.keys = torch.tensor(keys, dtype=torch.int64, device=device)
        self.query_edges = torch.tensor(query_edges, dtype=torch.int32, device=device)
        self.key_edges = torch.tensor(key_edges, dtype=torch.int32, device=device)
        self._masks: dict[tuple[int | None, torch.dtype], list[Tensor]] = {}

    def masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """Each segment's additive mask: the bottom right corner of one that fits the largest."""
        if (window, dtype) not in self._masks:
            queries, keys = max(self.query_lengths), max(self.key_lengths)
            visible = self.keys.new_ones(queries, keys, dtype=torch.bool).tril_(keys - queries)
            if window is not None:
                visible.triu_(keys - queries - window + 1)
            whole = torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0)
            corners = [whole[-q:, -k:] for q, k in zip(self.query_lengths, self.key_lengths, strict=True)]
            self._masks[window, dtype] = list(map(_aligned, corners)) if whole.is_cuda else corners
        return self._masks[window, dtype]


def _aligned(mask: Tensor) -> Tensor:
    """A copy whose rows start on a GPU's vector boundaries. torch would make its own in every layer."""
    return torch.nn.functional.pad(mask, (0, 16 - mask.shape[1] % 16))[:, : mask.shape[1]]


# Query [L, heads, D], key and value [L, key heads, D], layout, window → [L, heads, D].
# The window counts the query's own key.
Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor, Layout, int | None], Tensor]


def choose_attention(hidden: Tensor, heads: int, size: int, key_heads: int) -> Attend:
    """Call it outside activation checkpoints: the first call on a GPU runs a backward pass of its own."""
    flash = hidden.is_cuda and hidden.dtype in (torch.bfloat16, torch.float16)  # it has no fp32 kernel
    if flash and kernel_works(hidden.device, hidden.dtype, heads, size, key_heads):
        return attend_varlen
    return attend_by_segment


def attend_varlen(query: Tensor, key: Tensor, value: Tensor, layout: Layout, window: int | None) -> Tensor:
    key, value = key.index_select(0, layout.keys), value.index_select(0, layout.keys)
    grouping: dict[str, Any] = {"enable_gqa": True}
    if "enable_gqa" not in inspect.signature(varlen_attn).parameters:  # torch 2.11
        (key, value), grouping = _ungrouped(query, key, value), {}
    output = varlen_attn(
        query,
        key,
        value,
        layout.query_edges,
        layout.key_edges,
        max(layout.query_lengths),
        max(layout.key_lengths),
        window_size=(-1 if window is None else window - 1, 0),
        **grouping,
    )
    assert isinstance(output, Tensor)
    return output


def attend_by_segment(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, window: int | None
) -> Tensor:
    key, value = key.index_select(0, layout.keys), value.index_select(0, layout.keys)
    if query.is_cuda:  # its memory-efficient kernel, the one that takes a mask, wants equal head counts
        key, value = _ungrouped(query, key, value)
    queries = query[None].split(layout.query_lengths, 1)  # by token first, so each piece is contiguous
    keys, values = (x[None].split(layout.key_lengths, 1) for x in (key, value))
    outputs = []
    for *segment, mask in zip(queries, keys, values, layout.masks(window, query.dtype), strict=True):
        q, k, v = (x.transpose(1, 2) for x in segment)
        outputs.append(scaled_dot_product_attention(q, k, v, mask, enable_gqa=not q.is_cuda).transpose(1, 2))
    return torch.cat(outputs, 1).squeeze(0)


def _ungrouped(query: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in tensors]


@cache
def kernel_works(device: torch.device, dtype: torch.dtype, heads: int, size: int, key_heads: int) -> bool:
    return passes("Variable-length attention", partial(_compare, device, dtype, heads, size, key_heads))


def _compare(device: torch.device, dtype: torch.dtype, heads: int, size: int, key_heads: int) -> None:
    # Two prompts with three responses between them; one crosses the kernel's 128-token tile.
    segments = np.array([(5, 0, 0), (3, 0, 5), (140, 0, 5), (9, 0, 0), (1, 148, 9)], dtype=np.int32)
    layout = Layout(segments, device)
    *inputs, upstream = (
        noise(int(segments[:, 0].sum()), count, size, seed=seed, device=device, dtype=dtype)
        for seed, count in enumerate((heads, key_heads, key_heads, heads))
    )
    for window in (None, 4):
        results = []
        for path, precision in ((attend_varlen, dtype), (attend_by_segment, torch.float32)):
            query, key, value = (x.to(precision, copy=True).requires_grad_() for x in inputs)
            output = path(query, key, value, layout, window)
            results.append(
                [output, *torch.autograd.grad(output, (query, key, value), upstream.to(precision))]
            )
        for actual, expected in zip(*results, strict=True):
            error = float((actual - expected).detach().norm() / expected.detach().norm())
            if not error < 0.02:  # bf16's rounding gives about 0.003
                raise ArithmeticError(f"relative error {error:.3g} with window {window}")
