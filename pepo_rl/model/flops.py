"""The arithmetic that a row needs, for utilisation figures."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pepo_rl.model.architecture import attention_windows, head_size
from pepo_rl.records import PackedRow

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def training_flops(config: PreTrainedConfig, row: PackedRow, head_tokens: int, lora: bool = False) -> float:
    """Forward and backward, leaving out recomputation, masked pairs, fillers and LoRA's small matrices."""
    if head_tokens == 0 or not row.members:
        return 0.0
    hidden, layers, tokens = config.hidden_size, config.num_hidden_layers, len(row.input_ids)
    query_width = config.num_attention_heads * head_size(config)
    before_attention = hidden * (query_width + 2 * config.num_key_value_heads * head_size(config))
    after_attention = hidden * (query_width + 3 * config.intermediate_size)
    products = (
        before_attention * layers * tokens
        + after_attention * ((layers - 1) * tokens + head_tokens)  # the last layer feeds only the head
        + hidden * config.vocab_size * head_tokens
    )
    seen = row.positions.astype(np.int64) + 1
    pairs = sum(int(np.minimum(seen, window or tokens).sum()) for window in attention_windows(config))
    return float((4 if lora else 6) * products + 12 * query_width * pairs)  # frozen weights need no gradient
