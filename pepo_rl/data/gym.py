"""The problems of reasoning-gym's tasks."""

import base64
import difflib
import json
import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from importlib import metadata
from multiprocessing import get_context
from typing import Any

from pepo_rl.errors import UserError
from pepo_rl.system.resources import count_cores

log = logging.getLogger(__name__)

GYM = "gym"
GYM_INSTRUCTION = "Reason step by step, and put only your final answer between <answer> and </answer>."
_SEEDS = {"train": range(5000), "eval": range(10**6, 10**6 + 256)}  # one for each problem
_CHUNK = 100


def gym_version() -> str:
    try:
        return metadata.version("reasoning-gym")
    except metadata.PackageNotFoundError:
        raise UserError("reasoning-gym is not installed; pip install 'pepo-rl[gym]' adds it") from None


def gym_rows(task: str, role: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """From a process with a fixed hash seed, as some tasks draw from sets."""
    log.info("Making %d problems of %s, which later runs take from the cache", len(_SEEDS[role]), task)
    made = subprocess.run(
        [sys.executable, "-P", "-m", __name__, task, role],
        env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    if made.returncode:
        raise UserError(f"gym:{task}: {''.join(made.stderr.splitlines()[-1:]) or 'its process was killed'}")
    return enumerate(map(json.loads, made.stdout.splitlines()), start=1)


def entries(task: str, seeds: range) -> list[str]:
    import reasoning_gym

    lines = []
    for entry in reasoning_gym.create_dataset(task, seed=seeds.start, size=len(seeds)):
        exact = base64.b64encode(pickle.dumps(entry, 4)).decode()  # some scorers tell tuples from lists
        lines.append(
            json.dumps(entry | {"task": task, "pickled": exact}, default=lambda value: value.tolist())
        )
    return lines


def _make(task: str, seeds: range) -> list[str]:
    import reasoning_gym

    tasks = sorted(reasoning_gym.factory.DATASETS.keys() - {"composite"})
    if task not in tasks:
        close = difflib.get_close_matches(task, tasks, 1)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(tasks)}"
        sys.exit(f"there is no such task; {hint}")
    chunks = [seeds[start : start + _CHUNK] for start in range(0, len(seeds), _CHUNK)]
    with ProcessPoolExecutor(count_cores(), get_context("fork")) as pool:
        return [line for lines in pool.map(partial(entries, task), chunks) for line in lines]


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        made = _make(sys.argv[1], _SEEDS[sys.argv[2]])
    print(*made, sep="\n")
