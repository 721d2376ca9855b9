"""Keeps an engine generating on a thread of its own, whatever the driver is doing."""

import queue
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pepo_workers.determinism import set_deterministic
from pepo_workers.engines.protocol import Engine, Finished
from pepo_workers.specs import EngineSpec

_POLL_SECONDS = 2


class EngineRunner:
    """Offers the engine's methods, and `poll`. Each call runs on its thread, between two of its steps."""

    def __init__(self, spec: EngineSpec) -> None:
        self._thread = ThreadPoolExecutor(1, "engine")
        self._finished: queue.SimpleQueue[list[Finished] | BaseException | None] = queue.SimpleQueue()
        self._stepping = self._stopped = False
        self._engine = self._thread.submit(start_engine, spec).result()

    def __getattr__(self, method: str) -> Any:
        return lambda *args: self._thread.submit(self._call, method, args).result()

    def poll(self) -> list[Finished] | None:
        """Waits a little for requests to finish. None means that the runner is closed."""
        try:
            outcome = self._finished.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            self.ping()
            return []
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def ping(self) -> None:
        """Never returns while the engine is stuck."""
        if not self._stopped:
            self._thread.submit(lambda: None).result()

    def close(self) -> None:
        self._stopped = True
        self._finished.put(None)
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
            if finished := self._engine.step():
                self._finished.put(finished)
            self._thread.submit(self._step)
        except BaseException as error:
            self._finished.put(error)


def start_engine(spec: EngineSpec) -> Engine:
    set_deterministic(spec.deterministic, spec.device)
    if spec.kind == "vllm":
        from pepo_workers.engines.vllm_engine import VllmEngine

        return VllmEngine(spec)
    from pepo_workers.engines.transformers_engine import TransformersEngine

    return TransformersEngine(spec)
