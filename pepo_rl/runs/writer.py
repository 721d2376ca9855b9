"""Saving and logging, in order, off the critical path."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from pepo_rl.errors import RunError

_BACKLOG = 4  # beyond this a slow disk holds the loop back, in place of filling memory


class Writer:
    """A write that fails stops the run at the next call, and nothing queued behind it is written."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "writer")
        self._pending: deque[Future[None]] = deque()
        self.failed = False

    def submit(self, task: Callable[..., Any], *args: Any) -> None:
        while self._pending and (self._pending[0].done() or len(self._pending) >= _BACKLOG):
            self._pending.popleft().result()
        self._pending.append(self._thread.submit(self._run, task, args))

    def flush(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def close(self) -> None:
        self._thread.shutdown()
        self.flush()

    def _run(self, task: Callable[..., Any], args: tuple[Any, ...]) -> None:
        if self.failed:
            return
        try:
            task(*args)
        except BaseException as error:
            self.failed = True
            if isinstance(error, OSError):
                raise RunError(f"writing to the run folder failed: {error}") from error
            raise
