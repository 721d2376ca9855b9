"""What this process may use, which on a shared node or in a container is not all of the host's."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def count_cores() -> int:
    quotas = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return max(1, min([len(os.sched_getaffinity(0)), *(quota // period for quota, period in quotas)]))


def main_memory() -> int:
    limits = [*_limits("memory", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each cgroup that sets a limit there."""
    for folder in _cgroups(controller):
        with suppress(OSError, ValueError):  # the other version's file, or v2's "max" for no limit
            numbers = [int(word) for name in files for word in (folder / name).read_text().split()]
            if numbers[0] > 0:  # v1's -1 for no limit
                yield numbers


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's own and all above it: Slurm limits the job, and runs its tasks some levels below."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 has one tree, and names none
            tree, own = _CGROUP / controller if controllers else _CGROUP, Path(path.lstrip("/"))
            yield from (tree / level for level in (own, *own.parents))
