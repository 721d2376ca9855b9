"""Where each step's time goes, and a trace of it in the format that Perfetto opens."""

import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

STAGES = ("rollout", "credit", "score", "pack", "train", "apply", "sync", "probe")


class StepTimer:
    def __init__(self, trace: Path | None = None) -> None:
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._origin = time.perf_counter()
        self._trace = trace.open("w") if trace else None
        if self._trace:
            self._trace.write('[{"ph": "M", "pid": 0, "name": "process_name", "args": {"name": "pepo"}}')
        self.start_step()

    def start_step(self) -> None:
        self._seconds = dict.fromkeys(STAGES, 0.0)
        self._began, self._began_cpu = time.perf_counter(), time.process_time()

    def end_step(self) -> dict[str, float]:
        """The driver's wait in each stage. Under streaming, `rollout` is only what training did not hide."""
        total = time.perf_counter() - self._began
        self._event("step", self._began, ph="X", dur=total * 1e6)
        seconds = self._seconds | {"step": total, "driver_cpu": time.process_time() - self._began_cpu}
        return {f"{name}_seconds": value for name, value in seconds.items()}

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
        self._seconds[name] = self._seconds.get(name, 0.0) + seconds
        self._event(name, began, ph="X", dur=seconds * 1e6)

    def begin(self, name: str) -> Callable[[object], None]:
        """Traces work that overlaps other work. The result ends it, as a future's callback on any thread."""
        tags = {"cat": "groups", "id": next(self._ids)}
        self._event(name, time.perf_counter(), ph="b", **tags)
        return lambda _: self._event(name, time.perf_counter(), ph="e", **tags)

    def close(self) -> None:
        with self._lock:
            if self._trace:
                self._trace.write("]\n")  # Perfetto also opens a killed run's trace, which lacks this
                self._trace.close()
            self._trace = None

    def _event(self, name: str, moment: float, **fields: Any) -> None:
        with self._lock:
            if self._trace:
                event = {"name": name, "pid": 0, "tid": 0, "ts": (moment - self._origin) * 1e6, **fields}
                self._trace.write(",\n" + json.dumps(event))
                if name == "step":
                    self._trace.flush()
