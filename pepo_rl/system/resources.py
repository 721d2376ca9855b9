"""What this process may use, which on a shared node or in a container is not all of the host's."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def count_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # no container, or "max" for no limit
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        return max(1, min(cores, quota // period))
    return cores


def main_memory() -> int:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        return min(total, int((_CGROUP / "memory.max").read_text()))
    return total
