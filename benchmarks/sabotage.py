"""`pepo train` with planned faults: python -m benchmarks.sabotage PLAN key=value ...

PLAN is a JSON list of faults. Each is struck off as it happens, so the same command goes on with the rest.
"""

import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil


@dataclass(frozen=True)
class Fault:
    victim: str  # driver, engine, learner, reward, or job for every process
    phase: str  # generation, update, sync or save
    step: int
    moment: float = 0.0  # how far into the phase, as a share of its last duration
    index: int = 0
    signal: str = "SIGKILL"


def write_plan(path: Path, faults: list[Fault]) -> None:
    path.with_suffix(".new").write_text(json.dumps([asdict(fault) for fault in faults]))
    path.with_suffix(".new").replace(path)


def read_plan(path: Path) -> list[Fault]:
    return [Fault(**fault) for fault in json.loads(path.read_text())]


class Saboteur:
    def __init__(self, plan: Path, logs: Path) -> None:
        self._plan, self._logs, self.step = plan, logs, 0
        self._seconds: dict[str, float] = {}
        self._timer: threading.Timer | None = None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        idle = self._timer is None or not self._timer.is_alive()
        for fault in read_plan(self._plan)[: 1 if idle else 0]:
            if fault.phase == name and fault.step <= self.step:
                if delay := fault.moment * self._seconds.get(name, 0.0):
                    self._timer = threading.Timer(delay, self._strike, [fault])
                    self._timer.start()
                else:
                    self._strike(fault)
        began = time.perf_counter()
        yield
        self._seconds[name] = min(time.perf_counter() - began, 2 * self._seconds.get(name, 1.0))

    def around(self, owner: type, method: str, name: str) -> None:
        setattr(owner, method, self._wrapped(getattr(owner, method), name))

    def _wrapped(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            with self.phase(name):
                return function(*args)

        return wrapper

    def _strike(self, fault: Fault) -> None:
        victims = self._victims(fault)
        if victims:  # otherwise it is still being replaced, and the fault waits for the next step
            write_plan(self._plan, read_plan(self._plan)[1:])
        for pid in victims:
            if psutil.pid_exists(pid):
                os.kill(pid, signal.Signals[fault.signal])

    def _victims(self, fault: Fault) -> list[int]:
        children = psutil.Process().children(recursive=True)
        if fault.victim in ("driver", "job"):
            return [child.pid for child in children if fault.victim == "job"] + [os.getpid()]
        living = {child.pid: child for child in children if child.status() != psutil.STATUS_ZOMBIE}
        if fault.victim == "reward":
            return [pid for pid, child in living.items() if "pepo_rl.user_code.server" in child.cmdline()][:1]
        log = (self._logs / f"{fault.victim}-{fault.index}.log").read_text(errors="replace")
        return [pid for pid in map(int, re.findall(r": process (\d+) on ", log)) if pid in living][-1:]


def main(plan: str, *words: str) -> int:
    from pepo_launch.cli import main as pepo
    from pepo_launch.settings.overrides import given
    from pepo_rl.rollout.sampler import Sampler
    from pepo_rl.runs.checkpointer import Checkpointer
    from pepo_workers.cluster.learner_pool import LearnerPool
    from pepo_workers.cluster.weight_sync import WeightSync

    saboteur = Saboteur(Path(plan), Path(given(words)["run.dir"], "logs"))
    groups, arrivals = Sampler.groups, Sampler._arrivals

    def counted(sampler: Sampler, step: int) -> Any:
        saboteur.step = step
        return groups(sampler, step)

    def generating(*args: Any) -> Any:
        with saboteur.phase("generation"):
            yield from arrivals(*args)

    Sampler.groups, Sampler._arrivals = counted, generating
    saboteur.around(LearnerPool, "apply", "update")
    saboteur.around(WeightSync, "_transfer", "sync")
    saboteur.around(Checkpointer, "save", "save")
    return pepo(["train", *words])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
