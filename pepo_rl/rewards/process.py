"""One grading process, as the pool sees it. It is started when needed, and again after it is stopped."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pepo_rl.errors import RunError, UserError
from pepo_rl.records import Verdict
from pepo_rl.rewards.requests import Call, Loaded
from pepo_rl.rewards.settings import RewardConfig
from pepo_rl.system.child import Child, describe_exit, start_module
from pepo_rl.system.process_clock import TICK, ProcessClock
from pepo_rl.user_code.loading import first_digest

_LOAD_SECONDS = 600  # a custom reward may load a model of its own


def twice(request: Callable[[], Any]) -> Any:
    """Retries once if the process dies, so that a kill from outside does not cost a response its reward."""
    try:
        return request()
    except ChildProcessError:
        return request()


class RewardProcess:
    """`known` is shared by a pool's processes, and holds each reward as the first of them loaded it."""

    def __init__(
        self, config: RewardConfig, steps: int | None, closing: threading.Event, known: dict[str, Loaded]
    ) -> None:
        self._config, self._steps, self._closing, self._known = config, steps, closing, known
        self._folder = Path.cwd()  # a replacement must find the same file.py
        self._running: tuple[Child, Connection] | None = None
        self._loaded: set[str] = set()

    def load(self, spec: str) -> None:
        if spec in self._loaded:
            return
        self.send("load", spec, self._config, self._steps)
        if isinstance(loaded := self.receive(_LOAD_SECONDS), UserError):
            raise loaded
        if (
            self._known.setdefault(spec, loaded) != loaded
            or first_digest(spec, loaded.digest) != loaded.digest
        ):
            self.stop()
            raise RunError(
                f"the reward {spec} was edited while in use, so a replaced worker would score differently; "
                "restore its file and those that it imports, or start again with the new ones"
            )
        self._loaded.add(spec)

    def grade(self, call: Call) -> list[Verdict]:
        if self._running and self._running[0].process.poll() is not None:
            self.stop()  # it died while idle, which is no fault of this response
        self.load(call.spec)
        self.send("grade", call)
        try:
            return self.receive(self.seconds_for(call))
        except TimeoutError:
            return call.timed_out(self.seconds_for(call))

    def seconds_for(self, call: Call) -> float:
        return self._config.seconds_for(call.spec) * len(call.responses)

    def send(self, *request: Any) -> None:
        if self._closing.is_set():
            raise CancelledError
        with self._connected() as (_, connection):
            connection.send(request)

    def receive(self, seconds: float, unless: Callable[[], object] | None = None) -> Any:
        """The next reply. None as soon as `unless` holds."""
        with self._connected() as (child, connection):
            clock = ProcessClock(child.process.pid)
            while not connection.poll(TICK):
                if self._closing.is_set():
                    raise CancelledError
                if child.process.poll() is not None:  # a process that it forked may hold the socket open
                    raise EOFError
                if seconds < math.inf and clock.read() > seconds:
                    raise TimeoutError(f"no result within {seconds:g} s")
                if unless and unless():
                    return None
            return connection.recv()

    def stop(self) -> None:
        if self._running:
            child, connection = self._running
            self._running, self._loaded = None, set()
            child.kill()
            connection.close()

    @contextmanager
    def _connected(self) -> Iterator[tuple[Child, Connection]]:
        """Any failure stops the process, so that no late reply can be taken for another's."""
        running = self._running = self._running or self._start()
        try:
            yield running
        except (EOFError, ConnectionError):
            self.stop()
            code = running[0].process.returncode
            raise ChildProcessError(f"the reward's process ended with {describe_exit(code)}") from None
        except BaseException:
            self.stop()
            raise

    def _start(self) -> tuple[Child, Connection]:
        child, ours = start_module("pepo_rl.rewards.worker", self._folder)
        return child, Connection(ours.detach())
