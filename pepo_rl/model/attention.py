"""Causal attention over a packed row, in which each response also sees its prompt.

A segment's keys are its prompt's followed by its own, so its queries are the last of its keys' positions:
causality is aligned to the bottom right, as it is in FlashAttention 2.
"""

import importlib.util
import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from pepo_rl.model.self_check import noise, passes
from pepo_rl.records import Ids

PACKED = "pepo_packed"  # transformers makes no mask for an attention that it does not know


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


def _attend(
    module: Any,
    query: Tensor,  # [1, heads, L, D]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    tensors = {name for name, value in options.items() if isinstance(value, Tensor)} - {"position_ids"}
    if attention_mask is not None or options.get("softcap") or tensors:
        raise NotImplementedError("packed attention has no masks, soft caps, sinks or biases")
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    # FlashAttention has no fp32 kernel.
    flash = query.is_cuda and query.dtype != torch.float32 and key.shape == value.shape
    flash = flash and kernel_works(query.device, query.dtype, *query.shape[1:], key.shape[1])
    attend = attend_varlen if flash else attend_by_segment
    return attend(query, key, value, layout, sliding_window, scaling)[None], None


AttentionInterface.register(PACKED, _attend)


def attend_varlen(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, window: int | None, scale: float | None = None
) -> Tensor:
    """[L, heads, D], and twice [L, key heads, D] → [L, heads, D]. The window counts the query's own key."""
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
        scale=scale,
        window_size=(-1 if window is None else window - 1, 0),
        **grouping,
    )
    assert isinstance(output, Tensor)
    return output


def attend_by_segment(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, window: int | None, scale: float | None = None
) -> Tensor:
    key, value = key.index_select(0, layout.keys), value.index_select(0, layout.keys)
    if query.is_cuda:  # its memory-efficient kernel, the one that takes a mask, wants equal head counts
        key, value = _ungrouped(query, key, value)
    queries = query[None].split(layout.query_lengths, 1)  # by token first, so each piece is contiguous
    keys, values = (x[None].split(layout.key_lengths, 1) for x in (key, value))
    outputs = []
    for *segment, mask in zip(queries, keys, values, layout.masks(window, query.dtype), strict=True):
        q, k, v = (x.transpose(1, 2) for x in segment)
        output = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=not q.is_cuda)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1).squeeze(0)


def _ungrouped(query: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in tensors]


@cache
def kernel_works(device: torch.device, dtype: torch.dtype, heads: int, size: int, key_heads: int) -> bool:
    comparison = partial(_compare, device, dtype, heads, size, key_heads)
    # These hooks hide the comparison's own backward pass from an activation checkpoint around it.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        return _third_flash_works(device, comparison) or passes("Variable-length attention", comparison)


def _third_flash_works(device: torch.device, comparison: Callable[[], None]) -> bool:
    """Puts FlashAttention 3 behind torch's call, on a Hopper card that has it installed."""
    wanted = importlib.util.find_spec("flash_attn_interface") and device.type == "cuda"
    # Its backward pass is not repeatable.
    if (
        not wanted
        or torch.cuda.get_device_capability(device)[0] != 9
        or torch.are_deterministic_algorithms_enabled()
    ):
        return False

    def activated() -> None:
        torch.nn.attention.activate_flash_attention_impl("FA3")
        comparison()

    if not (works := passes("FlashAttention 3", activated)):
        torch.nn.attention.restore_flash_attention_impl()
    return works


def _compare(device: torch.device, dtype: torch.dtype, heads: int, size: int, key_heads: int) -> None:
    # Two prompts with three responses between them; one crosses the kernel's 128-token tile.
    segments = np.array([(5, 0, 0), (3, 0, 5), (140, 0, 5), (9, 0, 0), (1, 148, 9)], dtype=np.int32)
    layout = Layout(segments, device)
    *inputs, upstream = (
        noise(int(segments[:, 0].sum()), count, size, seed=seed, device=device, dtype=dtype)
        for seed, count in enumerate((heads, key_heads, key_heads, heads))
    )
    for window, scale in ((None, None), (4, 0.5 * size**-0.5)):
        results = []
        for path, precision in ((attend_varlen, dtype), (attend_by_segment, torch.float32)):
            query, key, value = (x.to(precision, copy=True).requires_grad_() for x in inputs)
            output = path(query, key, value, layout, window, scale)
            results.append(
                [output, *torch.autograd.grad(output, (query, key, value), upstream.to(precision))]
            )
        for actual, expected in zip(*results, strict=True):
            error = float((actual - expected).detach().norm() / expected.detach().norm())
            if not error < 0.02:  # bf16's rounding gives about 0.003
                raise ArithmeticError(f"relative error {error:.3g} with window {window}")
