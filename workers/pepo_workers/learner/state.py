"""A learner's part of a checkpoint: whole fp32 tensors by name, which any rank count or ZeRO stage reads."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor, nn

from pepo_rl.system.resources import main_memory
from pepo_workers.specs import CHECKPOINT_SHARE, NODE_GPUS, Bucket
from pepo_workers.sync.buckets import SHARD_BYTES

if TYPE_CHECKING:
    from pepo_workers.learner.zero import Zero

MOMENTS = ("exp_avg", "exp_avg_sq")

_PROGRESS = "learner.json"

Writes = dict[str, Future[str]]  # each file's checksum, once it is on the disk


def save_state(
    folder: Path, zero: "Zero", parameters: Mapping[str, nn.Parameter], shards: Sequence[Bucket], updates: int
) -> Writes:
    """Every rank must call it. They take the files in turn, and return once they hold a copy of theirs."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    at_once = math.ceil(CHECKPOINT_SHARE * main_memory() / min(ranks, NODE_GPUS) / SHARD_BYTES)
    moments = (None, *MOMENTS) if updates else (None,)
    files = [(moment, number, shard) for moment in moments for number, shard in enumerate(shards, 1)]
    thread = ThreadPoolExecutor(1, "checkpoint")
    writes: Writes = {}
    for place, (moment, number, shard) in enumerate(files):
        ours, tensors = place % ranks == rank, {}
        if ours and len(writes) >= at_once:
            list(writes.values())[-at_once].exception()  # waits; a failure is reported with the checksums
        for name, _ in shard:
            whole = zero.read(parameters[name], moment)
            if ours:
                tensors[name] = whole.cpu()
        if ours:
            file = f"{moment or 'weights'}-{number:05d}.safetensors"
            writes[file] = thread.submit(_write, folder / file, tensors)
    thread.shutdown(wait=False)
    if rank == 0:
        (folder / _PROGRESS).write_text(json.dumps({"updates": updates}) + "\n")
    return writes


def _write(path: Path, tensors: dict[str, Tensor]) -> str:
    """As safetensors, whose own writer cannot hash what it writes."""
    entries, end = {}, 0
    for name, tensor in tensors.items():
        entries[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    pieces = [memoryview(len(header).to_bytes(8, "little") + header)]
    pieces += [tensor.numpy().data for tensor in tensors.values()]
    checksum = hashlib.sha256()
    with path.open("wb") as file:
        for piece in pieces:
            checksum.update(piece)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())
    return checksum.hexdigest()


def load_state(
    folder: Path, zero: "Zero", parameters: Mapping[str, nn.Parameter], empty_update: Callable[[], None]
) -> int:
    """Returns the number of updates applied so far."""
    updates = json.loads((folder / _PROGRESS).read_text())["updates"]

    def load(moment: str | None) -> None:
        missing = dict(parameters)
        for path in sorted(folder.glob(f"{moment or 'weights'}-*.safetensors")):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (the file is not iterable)
                    zero.write(missing.pop(name), file.get_tensor(name), moment)
        assert not missing, f"{folder} lacks {moment or 'weights'} of {min(missing)}"

    load(None)
    empty_update()  # copies the master weights to the working ones, and makes AdamW allocate its state
    for moment in MOMENTS if updates else ():
        load(moment)
    zero.set_update_count(updates)
    return updates
