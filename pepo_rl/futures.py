"""Waits for futures without a thread."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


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
