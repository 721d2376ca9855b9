"""Keeps an engine generating on a thread of its own, whatever the driver is doing."""

import queue
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from pepo_rl.system.startup import quick_imports
from pepo_workers.determinism import set_deterministic
from pepo_workers.engines.protocol import Engine, Finished, Meter
from pepo_workers.specs import EngineSpec

_POLL_SECONDS = 2
_ENGINES = {
    "vllm": "pepo_workers.engines.vllm.engine:VllmEngine",
    "transformers": "pepo_workers.engines.transformers.engine:TransformersEngine",
}


# Calls that it passes on are checked against the engine's methods.
if TYPE_CHECKING:
    _Offering = Engine
else:
    _Offering = object


class EngineRunner(_Offering):
    """Offers the engine's methods, and `poll`. Each call runs on its thread, between two of its steps."""

    def __init__(self, spec: EngineSpec, start: Callable[[EngineSpec], Engine] | None = None) -> None:
        self._thread = ThreadPoolExecutor(1, "engine")
        self._reports: queue.SimpleQueue[list[Finished] | BaseException | None] = queue.SimpleQueue()
        self._stepping = self._stopped = False
        self._engine = self._thread.submit(start or start_engine, spec).result()

    if not TYPE_CHECKING:

        def __getattr__(self, method: str) -> Any:
            return lambda *args: self._thread.submit(self._call, method, args).result()

    def poll(self) -> list[Finished] | None:
        """Waits a little for requests to finish. None means that it is closed."""
        try:
            outcome = self._reports.get(timeout=_POLL_SECONDS)
        except queue.Empty:  # it never returns while the engine is stuck
            return None if self._stopped else self._thread.submit(list).result()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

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
            finished = self._engine.step()
            self._engine.meter.busy_seconds += time.perf_counter() - began
            if finished:
                self._reports.put(finished)
            self._thread.submit(self._step)
        except BaseException as error:
            self._reports.put(error)


def start_engine(spec: EngineSpec) -> Engine:
    set_deterministic(spec.deterministic, spec.device)
    with quick_imports():
        engine = resolve_name(_ENGINES[spec.kind])
    return engine(spec)
