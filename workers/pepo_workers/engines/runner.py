"""Keeps an engine generating on a thread of its own, whatever the driver is doing."""

import queue
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from pepo_rl.system.startup import quick_imports
from pepo_workers.determinism import set_deterministic
from pepo_workers.engines.protocol import Engine, Finished, Meter, Report
from pepo_workers.specs import EngineSpec

_POLL_SECONDS = 2
_ENGINES = {
    "vllm": "pepo_workers.engines.vllm_engine:VllmEngine",
    "transformers": "pepo_workers.engines.transformers_engine:TransformersEngine",
}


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

    def give_up(self, takers_tokens: int) -> list[int]:
        """Drops its earliest unbegun requests, while that evens out its work and the taker's."""

        def drop() -> list[int]:
            keys, gap = [], self._engine.tokens_left() - takers_tokens
            for key, request in self._engine.unbegun.items():
                if gap <= (tokens := len(request.seeds) * request.sampling.max_new_tokens):
                    break
                keys.append(key)
                gap -= 2 * tokens
            if keys:
                self._engine.abort(keys)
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
            finished = self._engine.step()
            self._engine.meter.busy_seconds += time.perf_counter() - began
            state = bool(self._engine.unbegun), self._engine.has_room
            if finished or state != self._reported:
                self._reported = state
                self._reports.put(self._report(finished))
            self._thread.submit(self._step)
        except BaseException as error:
            self._reports.put(error)

    def _report(self, finished: list[Finished]) -> Report:
        return Report(finished, len(self._engine.unbegun), self._engine.has_room, self._engine.tokens_left())


def start_engine(spec: EngineSpec) -> Engine:
    set_deterministic(spec.deterministic, spec.device)
    with quick_imports():
        engine = resolve_name(_ENGINES[spec.kind])
    return engine(spec)
