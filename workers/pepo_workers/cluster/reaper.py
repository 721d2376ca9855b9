"""Ends a job's processes and removes its scratch folder, however the job itself ends."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from pepo_rl.system.signals import signals_blocked
from pepo_workers.cluster.environment import scratch_folder

_PATIENCE_SECONDS = 10  # a process in uninterruptible sleep outlasts SIGKILL


@contextmanager
def reaped_scratch() -> Iterator[Path]:
    """A folder that marks the job's processes: those whose environment names it, and their children."""
    with scratch_folder() as folder:
        with signals_blocked():
            reaper = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(folder)],
                stdin=subprocess.PIPE,  # it closes when this process ends, even by SIGKILL
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        try:
            yield folder
        finally:
            _reap(str(folder), spared={os.getpid()})
            reaper.communicate()


def _reap(folder: str, spared: set[int]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (marked := _marked(folder, spared)) and time.monotonic() < deadline:
        for process in marked:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def _marked(folder: str, spared: set[int]) -> set[psutil.Process]:
    marked: set[psutil.Process] = set()
    for pid in set(psutil.pids()) - spared:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            ours = process.uids().real == os.getuid()
            if ours and any(folder in text for text in process.environ().values()):
                marked |= {process, *process.children(recursive=True)}
    return {process for process in marked if process.pid not in spared}


if __name__ == "__main__":
    sys.stdin.buffer.read()
    _reap(sys.argv[1], spared={os.getpid()})
    shutil.rmtree(sys.argv[1], ignore_errors=True)
