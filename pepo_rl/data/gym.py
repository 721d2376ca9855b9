"""The problems of reasoning-gym's tasks."""

import difflib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib import metadata
from typing import Any

from pepo_rl.errors import UserError

GYM = "gym"
GYM_INSTRUCTION = "Reason step by step, and put only your final answer between <answer> and </answer>."
_SEEDS = {"train": range(5000), "eval": range(10**6, 10**6 + 256)}  # one for each problem


def gym_version() -> str:
    try:
        return metadata.version("reasoning-gym")
    except metadata.PackageNotFoundError:
        raise UserError("reasoning-gym is not installed; pip install 'pepo-rl[gym]' adds it") from None


def gym_rows(task: str, role: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """From a process with a fixed hash seed, as some tasks draw from sets."""
    made = subprocess.run(
        [sys.executable, "-P", "-m", __name__, task, role],
        env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    if made.returncode:
        raise UserError(f"gym:{task}: {''.join(made.stderr.splitlines()[-1:]) or 'its process was killed'}")
    return enumerate(map(json.loads, made.stdout.splitlines()), start=1)


def entries(task: str, seeds: range) -> Iterator[str]:
    import reasoning_gym

    tasks = sorted(reasoning_gym.factory.DATASETS.keys() - {"composite"})
    if task not in tasks:
        close = difflib.get_close_matches(task, tasks, 1)
        sys.exit(
            "there is no such task; "
            + (f"did you mean {close[0]}?" if close else f"there are {', '.join(tasks)}")
        )
    for entry in reasoning_gym.create_dataset(task, seed=seeds.start, size=len(seeds)):
        yield json.dumps(entry | {"task": task}, default=lambda value: value.tolist())


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        lines = list(entries(sys.argv[1], _SEEDS[sys.argv[2]]))
    print(*lines, sep="\n")
