"""Writes a model's weights as safetensors, holding one shard at a time."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

INDEX = "model.safetensors.index.json"
SHARD_BYTES = 1 << 30


def write_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = written = 0

    def flush() -> None:
        save_file(held, folder / f"shard-{len(shards)}", {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in weights:
        if held and size - written + tensor.nbytes > SHARD_BYTES:
            flush()
            written = size
        held[name] = tensor.to("cpu", copy=True).contiguous()
        size += tensor.nbytes
    flush()

    homes: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05d}-of-{len(shards):05d}" if len(shards) > 1 else "model"
        (folder / f"shard-{number}").rename(folder / f"{file}.safetensors")
        homes |= dict.fromkeys(names, f"{file}.safetensors")
    if len(shards) > 1:
        (folder / INDEX).write_text(
            json.dumps({"metadata": {"total_size": size}, "weight_map": homes}, indent=2)
        )
