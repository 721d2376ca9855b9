"""Turns a scheduler's signals, and a first Ctrl-C, into a stop at a moment when the run can be saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self, TypeVar

from pepo_rl.errors import Interrupted, Stopped

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)

T = TypeVar("T")


class Stop:
    """While it is open a signal is only noted. It raises `Stopped` in the next `at_once` block."""

    def __init__(self) -> None:
        self._signal: signal.Signals | None = None
        self._armed = False
        self._handling = ExitStack()

    def __enter__(self) -> Self:
        self._handling.enter_context(_handled(SIGNALS, self._receive))
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
            self._handling.enter_context(_handled([signal.SIGINT], self._interrupt))
        return self

    def __exit__(self, *_: object) -> None:
        self._handling.close()

    @contextmanager
    def at_once(self, allowed: bool = True) -> Iterator[None]:
        """Inside this block a signal stops the run immediately, so use it for work that may be lost."""
        self._armed = allowed
        try:
            self._raise_if_due()
            yield
        finally:
            self._armed = False

    def between(self, items: Iterator[T], unless: Callable[[], object]) -> Iterator[T]:
        """Yields the items. A signal interrupts the wait for the next one, unless `unless()` holds."""
        while True:
            with self.at_once(not unless()):
                item = next(items, None)
            if item is None:
                return
            yield item

    def _interrupt(self, number: int, frame: Any) -> None:
        signal.signal(number, signal.default_int_handler)
        with suppress(OSError):  # not print, which the signal may have interrupted
            os.write(2, b"\nStopping where the run can be saved. Ctrl-C again stops at once.\n")
        self._receive(number, frame)

    def _receive(self, number: int, _: Any) -> None:
        self._signal = signal.Signals(number)
        self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self._armed and self._signal:
            self._armed = False  # a second signal must not break off the clean-up
            ending = Interrupted if self._signal == signal.SIGINT else Stopped
            raise ending(
                f"stopped by {self._signal.name}; the run is unfinished, and the same command resumes it"
            )


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Lists each of `SIGNALS` as it arrives, in place of dying of it."""
    received: list[int] = []
    with _handled(SIGNALS, lambda number, _: received.append(number)):
        yield received


@contextmanager
def _handled(numbers: Sequence[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other thread is given signals
            for number in numbers:
                if number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN:
                    continue  # under nohup the run is meant to go on
                stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield


@contextmanager
def signals_blocked() -> Iterator[None]:
    """Processes started inside inherit the block. Slurm signals a whole job; only the driver may react."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
