"""Time limits that mean the same on an idle machine and on a busy one."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

TICK = 0.1  # seconds between readings
_JIFFY = 1 / os.sysconf("SC_CLK_TCK")
_KERNEL_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


class ProcessClock:
    """Counts the time that some process trees spend computing or asleep, but not waiting for a core.

    It starts at its first reading, so work that ends within one tick costs no look at /proc.
    """

    def __init__(self, *pids: int, tick: float = TICK) -> None:
        self.seconds = 0.0
        self.threads = 0
        self._pids, self._tick = pids, tick
        self._last: tuple[float, float] | None = None

    def read(self) -> float:
        cpu, runnable, self.threads = 0.0, False, 0
        for pid in (pid for root in self._pids for pid in process_tree(root)):
            with contextlib.suppress(OSError):  # it ended meanwhile
                cpu += sum(map(int, _stat(Path(f"/proc/{pid}"))[11:15])) * _JIFFY
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    self.threads += 1
                    runnable = runnable or _stat(thread)[0] == b"R"
        now = time.monotonic()
        if self._last is not None:
            wall, computed = now - self._last[0], max(cpu - self._last[1], 0)
            # A late reading says nothing of the time before it: the whole job may have been suspended.
            self.seconds += min(wall, computed) if runnable else min(wall, 2 * self._tick)
        self._last = now, cpu
        return self.seconds


def _stat(folder: Path) -> list[bytes]:
    """The fields after the name: the state is first, and 11 to 14 are its own and its children's CPU time."""
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()


def process_tree(pid: int) -> Iterator[int]:
    yield pid
    with contextlib.suppress(OSError, psutil.Error):
        if _KERNEL_LISTS_CHILDREN:
            for thread in os.listdir(f"/proc/{pid}/task"):
                for child in Path(f"/proc/{pid}/task/{thread}/children").read_bytes().split():
                    yield from process_tree(int(child))
        else:  # far slower: psutil reads every process of the machine
            yield from (child.pid for child in psutil.Process(pid).children(recursive=True))
