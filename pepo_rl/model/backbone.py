"""transformers' own forward pass, as far as the head, over a packed row or over one sequence."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from pepo_rl.model.attention import PACKED, Layout
from pepo_rl.model.loading import body_of
from pepo_rl.records import Ids, PackedRow

_CACHES = ("past_key_values", "cache_params", "state")


class Backbone:
    def __init__(self, model: Any, shares_prompts: bool, checkpointed_layers: int = 0) -> None:
        self._body, self._shares_prompts = body_of(model), shares_prompts
        if shares_prompts:
            model.set_attn_implementation(PACKED)
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        for layer in layers[:checkpointed_layers]:  # transformers' own switch also needs dropout on
            layer.forward = partial(_checkpointed, layer.forward)
        embedding = model.get_input_embeddings()
        self._tied = embedding if embedding.weight is model.get_output_embeddings().weight else None
        self._fp32_buffers = [
            (module, name, buffer.clone())
            for module in self._body.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.dtype == torch.float32
        ]

    def __call__(self, row: PackedRow, wanted: Ids, device: torch.device) -> Tensor:
        """The final hidden states at the `wanted` places of the row, [len(wanted), H]."""
        self._restore_buffers(device)
        # A sparse gradient is added into the tied head's dense one, which spares a CPU a second [V, H]
        # tensor. Repeated ids are then summed in the weight's own dtype, so bf16 is left out.
        if isinstance(self._tied, nn.Embedding):
            self._tied.sparse = device.type == "cpu" and self._tied.weight.dtype == torch.float32
        hidden = self._packed(row, device) if self._shares_prompts else self._one_at_a_time(row, device)
        return hidden.index_select(0, indices(wanted, device))

    def _packed(self, row: PackedRow, device: torch.device) -> Tensor:
        output = self._body(
            input_ids=indices(row.input_ids, device)[None],
            position_ids=indices(row.positions, device)[None],
            use_cache=False,
            layout=Layout(row.segments, device),
        )
        return output.last_hidden_state[0]

    def _one_at_a_time(self, row: PackedRow, device: torch.device) -> Tensor:
        """Each response runs behind its prompt, whose own states come from the first such pass."""
        prompts = {start for _, start, length in row.segments.tolist() if length}
        pieces, end = [], 0
        for length, prompt_start, prompt_length in row.segments.tolist():
            start, end = end, end + length
            if start not in prompts:
                ids = row.input_ids[np.r_[prompt_start : prompt_start + prompt_length, start:end]]
                hidden = read(self._body, indices(ids, device))
                pieces.append(hidden if start == prompt_start + prompt_length else hidden[prompt_length:])
        return torch.cat(pieces)

    def _restore_buffers(self, device: torch.device) -> None:
        """Casting a model to bf16 rounds its rotary frequencies, which ruins the angles of far positions."""
        for module, name, exact in self._fp32_buffers:
            setattr(module, name, exact.to(device))


def read(body: nn.Module, ids: Tensor) -> Tensor:
    """[L] → the final hidden states, [L, H]."""
    return body(input_ids=ids[None], use_cache=False).last_hidden_state[0]


def read_on(body: nn.Module, ids: Tensor, cache: dict[str, Any]) -> Tensor:
    """As `read`, for tokens that follow those in transformers' own cache, which is updated."""
    output = body(input_ids=ids[None], use_cache=True, **cache)
    cache |= {name: output[name] for name in _CACHES if name in output}
    return output.last_hidden_state[0]


def indices(ids: NDArray[np.integer[Any]], device: torch.device) -> Tensor:
    return torch.tensor(ids, dtype=torch.int64, device=device)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)
