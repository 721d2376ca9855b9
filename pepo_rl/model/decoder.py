"""Llama's block over a packed row, on the modules of a transformers model.

Parameters are reached only by calling the module that owns them, which is what ZeRO 3 and LoRA hook.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pepo_rl.model.architecture import attention_windows, head_size
from pepo_rl.model.attention import Attend, Layout, choose_attention
from pepo_rl.records import Ids, PackedRow

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class _Context:
    attend: Attend
    layout: Layout
    cos: Tensor  # [L, 1, D]
    sin: Tensor  # [L, 1, D / 2]


class Decoder:
    def __init__(self, model: PreTrainedModel, checkpointing: bool) -> None:
        self.body = model.model
        self.windows = attention_windows(model.config)
        self.checkpointing = checkpointing
        self.tied = model.lm_head.weight is self.body.embed_tokens.weight
        # Copied because casting a model to bf16 rounds its buffers, which ruins the angles of far positions.
        self.frequencies = self.body.rotary_emb.inv_freq.to(torch.float32, copy=True)

    def __call__(self, row: PackedRow, wanted: Ids, device: torch.device) -> Tensor:
        """The final hidden states at the `wanted` places of the row, [len(wanted), H]."""
        hidden = self._embed(indices(row.input_ids, device))
        angles = indices(row.positions, device)[:, None, None] * self.frequencies.to(device)
        scale = self.body.rotary_emb.attention_scaling
        cos, sin = (angles.cos() * scale).to(hidden.dtype), (angles.sin() * scale).to(hidden.dtype)
        config = self.body.config
        attend = choose_attention(
            hidden, config.num_attention_heads, head_size(config), config.num_key_value_heads
        )
        context = _Context(attend, Layout(row.segments, device), cos.repeat(1, 1, 2), sin)
        places = [*[None] * (len(self.windows) - 1), indices(wanted, device)]
        for layer, window, kept in zip(self.body.layers, self.windows, places, strict=True):
            if self.checkpointing and torch.is_grad_enabled():
                hidden = checkpoint(_block, layer, hidden, context, window, kept, use_reentrant=False)
            else:
                hidden = _block(layer, hidden, context, window, kept)
        return self.body.norm(hidden)

    def _embed(self, ids: Tensor) -> Tensor:
        # A sparse gradient is added into the tied head's dense one, which spares a CPU a second [V, H]
        # tensor. Repeated ids are then summed in the weight's own dtype, so bf16 is left out.
        embedding = self.body.embed_tokens
        embedding.sparse = self.tied and ids.is_cpu and embedding.weight.dtype == torch.float32
        hidden = embedding(ids)
        embedding.sparse = False
        return hidden


def indices(ids: Ids, device: torch.device) -> Tensor:
    return torch.tensor(ids, dtype=torch.int64, device=device)


def _block(layer: Any, hidden: Tensor, context: _Context, window: int | None, kept: Tensor | None) -> Tensor:
    attention, normed = layer.self_attn, layer.input_layernorm(hidden)
    query, key, value = (
        project(normed).unflatten(1, (-1, attention.head_dim))
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    query, key = (_Rotary.apply(x, context.cos, context.sin) for x in (query, key))
    mixed = context.attend(query, key, value, context.layout, window).flatten(1)
    if kept is not None:  # after the last attention, nothing depends on the other places
        hidden, mixed = hidden.index_select(0, kept), mixed.index_select(0, kept)
    hidden = hidden + attention.o_proj(mixed)
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))


class _Rotary(torch.autograd.Function):
    """One allocation each way, where autograd would make five and seven. Its gradient is the turn back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return _turn(gradient, cos, sin, -1), None, None


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    turned, half = x * cos, sin.shape[-1]
    turned[..., :half].addcmul_(x[..., half:], sin, value=-direction)
    turned[..., half:].addcmul_(x[..., :half], sin, value=direction)
    return turned
