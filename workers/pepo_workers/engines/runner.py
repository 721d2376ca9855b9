"""Keeps an engine generating on a thread of its own, whatever the driver is doing."""

import queue
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from pepo_workers.determinism import set_deterministic
from pepo_workers.engines.protocol import Engine, Finished, Meter
from pepo_workers.specs import EngineSpec

_POLL_SECONDS = 2


class Report(NamedTuple):
    finished: list[Finished]
    unbegun: int  # requests
    has_room: bool


class EngineRunner:
    """Offers the engine's methods, and `poll`. Each call runs on its thread, between two of its steps."""

    def __init__(self, spec: EngineSpec, start: Callable[[EngineSpec], Engine] | None = None) -> None:
        self._thread = ThreadPoolExecutor(1, "engine")
        self._reports: queue.SimpleQueue[Report | BaseException | None] = queue.SimpleQueue()
        self._stepping = self._stopped = False
        self._reported: tuple[bool, bool] | None = None  # whether it had unbegun requests, and room
        self._engine = self._thread.submit(start or start_engine, spec).result()

    def __getattr__(self, method: str) -> Any:
        return lambda *args: self._thread.submit(self._call, method, args).result()

    def poll(self) -> Report | None:
        """Waits a little for requests to finish, or for room to come or go. None means that it is closed."""
        try:
            outcome = self._reports.get(timeout=_POLL_SECONDS)
        except queue.Empty:  # it never returns while the engine is stuck
            return None if self._stopped else self._thread.submit(self._report, []).result()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def give_up(self) -> list[int]:
        """Drops every other request that it has not begun, from the first on, and returns their keys."""

        def drop() -> list[int]:
            self._engine.abort(keys := list(self._engine.unbegun)[::2])
            return keys

        return self._thread.submit(drop).result()

    def read_meter(self) -> Meter:
        """And sets it back to zero."""

        def read() -> Meter:
            reading = replace(self._engine.meter)
            vars(self._engine.meter).update(vars(Meter()))
            return reading

        return self._thread.submit(read).result()

    def ping(self) -> None:
        """Never returns while the engine is stuck."""
        if not self._stopped:
            self._thread.submit(lambda: None).result()

    def close(self) -> None:
        self._stopped = True
        self._reports.put(None)
        self._thread.submit(self._engine.close).result()
        self._thread.shutdown()

    def _call(self, method: str, args: tuple[Any, ...]) -> Any:
        result = getattr(self._engine, method)(*args)
        self._reported = None
        if not self._stepping:
            self._stepping = True
            self._thread.submit(self._step)
        return result

    def _step(self) -> None:
        if self._stopped or not self._engine.busy:
            self._stepping = False
            return
        try:
            began = time.perf_counter()
            report = self._report(self._engine.step())
            self._engine.meter.busy_seconds += time.perf_counter() - began
            if report.finished or self._reported != (bool(report.unbegun), report.has_room):
                self._reported = bool(report.unbegun), report.has_room
                self._reports.put(report)
            self._thread.submit(self._step)
        except BaseException as error:
            self._reports.put(error)

    def _report(self, finished: list[Finished]) -> Report:
        return Report(finished, len(self._engine.unbegun), self._engine.has_room)


def start_engine(spec: EngineSpec) -> Engine:
    set_deterministic(spec.deterministic, spec.device)
    if spec.kind == "vllm":
        from pepo_workers.engines.vllm_engine import VllmEngine

        return VllmEngine(spec)
    from pepo_workers.engines.transformers_engine import TransformersEngine

    return TransformersEngine(spec)
