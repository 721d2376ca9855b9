"""The arithmetic that a row needs, for utilisation figures."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pepo_rl.records import PackedRow

if TYPE_CHECKING:
    from pepo_rl.model.architecture import Shape


def training_flops(shape: Shape, row: PackedRow, head_tokens: int, lora: bool = False) -> float:
    """Forward and backward, leaving out recomputation, masked pairs, fillers and LoRA's small matrices."""
    if not row.members:
        return 0.0
    tokens = len(row.input_ids)
    products = shape.products * tokens + shape.embedding * head_tokens
    seen = row.positions.astype(np.int64) + 1
    pairs = sum(int(np.minimum(seen, window or tokens).sum()) for window in shape.windows)
    # Frozen weights need no gradient.
    return float((4 if lora else 6) * products + 12 * shape.query_width * pairs)
