"""Waits for futures without a thread for each."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """The process's one loop, on a thread of its own. It outlives every future that is to wake it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="event loop", daemon=True).start()
    return loop


def awaited(future: Future[T]) -> Awaitable[T]:
    """Cancelling the wait leaves the future to its owner, who may still settle it."""
    return asyncio.shield(asyncio.wrap_future(future))


def after(inputs: Sequence[Future[Any]], action: Callable[..., T | Future[T]]) -> Future[T]:
    """What `action` returns for the inputs' values once all are in, or the first failure."""
    result: Future[T] = Future()
    remaining = threading.Semaphore(len(inputs) - 1)

    def settle(compute: Callable[[], Any]) -> None:
        try:
            value = compute()
        except BaseException as error:
            return result.set_exception(error)
        if isinstance(value, Future):
            value.add_done_callback(lambda later: settle(later.result))
        else:
            result.set_result(value)

    def arrived(_: Future[Any]) -> None:
        if not remaining.acquire(blocking=False):
            settle(lambda: action(*(future.result() for future in inputs)))

    for future in inputs:
        future.add_done_callback(arrived)
    return result
