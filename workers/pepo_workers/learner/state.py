"""A learner's part of a checkpoint: whole fp32 tensors by name, which any rank count or ZeRO stage reads."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from pepo_workers.learner.zero import MOMENTS, Zero
from pepo_workers.specs import Bucket

_PROGRESS = "learner.json"


def save_state(
    folder: Path | None,
    zero: Zero,
    parameters: Mapping[str, nn.Parameter],
    shards: Sequence[Bucket],
    updates: int,
) -> None:
    """Every rank must call it; only the one that is given a folder writes."""
    for moment in (None, *MOMENTS) if updates else (None,):
        for number, shard in enumerate(shards, 1):
            tensors = {name: zero.read(parameters[name], moment) for name, _ in shard}
            if folder:
                whole = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
                save_file(whole, folder / f"{moment or 'weights'}-{number:05d}.safetensors")
    if folder:
        (folder / _PROGRESS).write_text(json.dumps({"updates": updates}) + "\n")


def load_state(
    folder: Path, zero: Zero, parameters: Mapping[str, nn.Parameter], empty_update: Callable[[], None]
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
