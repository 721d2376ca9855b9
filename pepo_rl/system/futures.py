"""Waits for futures without a thread for each."""

import asyncio
import threading
from collections.abc import Awaitable, Coroutine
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
    """Cancelling the wait leaves the future to its owner, who may still complete it."""
    return asyncio.shield(asyncio.wrap_future(future))


def in_background(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, event_loop())
