"""`pepo train` as a user starts it, watched from outside."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.sabotage import write_plan
from pepo_rl.runs.folder import RunFolder

ROOT = Path(__file__).parents[1]


class Job:
    """In a session of its own, with a record of its processes and their sockets."""

    def __init__(self, words, folder, plan=None, prefix=()):
        self.folder, self._output = RunFolder(folder / "run"), folder / "output.txt"
        self.processes, self.listening, self.peers, self.homes, self.cores = set(), set(), set(), {}, set()
        temp = folder / ("t" * 150)
        temp.mkdir(parents=True, exist_ok=True)
        module = ["benchmarks.sabotage", str(plan)] if plan else ["pepo_launch", "train"]
        with self._output.open("w") as output:
            self.driver = psutil.Popen(
                [*prefix, sys.executable, "-m", *module, *words],
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=ROOT,
                env=os.environ | {"TMPDIR": str(temp)},
                start_new_session=True,
                # A background job ignores Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def output(self):
        return self._output.read_text()

    def watch(self, until=lambda: False, sockets=False):
        while self.driver.poll() is None and not until():
            with suppress(psutil.NoSuchProcess):
                self.processes.update(self.driver.children(recursive=True))
            for process in [self.driver, *self.processes]:
                with suppress(psutil.Error):
                    self._inspect(process, sockets)
            time.sleep(1.5)
        return self.driver.poll()

    def _inspect(self, process, sockets):
        self.cores.update(process.cpu_affinity())
        if process.name() == "gcs_server" and (home := process.environ().get("HOME")):
            self.homes.setdefault(home, os.listdir(home))
        for socket in process.net_connections("inet") if sockets else ():
            self.listening |= {socket.laddr.ip} if socket.status == "LISTEN" else set()
            self.peers |= {socket.raddr.ip} if socket.raddr else set()

    def survivors(self, seconds=5):
        deadline = time.monotonic() + seconds
        while (
            alive := [process for process in self.processes if _alive(process)]
        ) and time.monotonic() < deadline:
            time.sleep(0.2)
        return alive


def _alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def started(tiny_run, folder, *extra, faults=None, prefix=()):
    plan = None
    if faults is not None:
        folder.mkdir(exist_ok=True)
        write_plan(plan := folder / "plan.json", faults)
    job = Job(tiny_run(folder / "run", "cluster.mode=ray", *extra), folder, plan, prefix)
    try:
        yield job
    finally:
        with suppress(psutil.NoSuchProcess):
            job.driver.kill()  # its reaper ends the rest
        for process in job.survivors():
            with suppress(psutil.NoSuchProcess):
                process.kill()


def on_cpus_or(gpus):
    import torch

    if 0 < torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs, or none")
