"""When to call a reward again after it raised. A judge's service is often only busy."""

import random
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field

_BUSY_STATUS = re.compile(r"408|429|5\d\d")
_BUSY_TEXT = re.compile(
    r"\b(429|50[234]|529)\b|rate.?limit|too many requests|overloaded"
    r"|(api|read|connect)timeout|connect(ion)?error",
    re.IGNORECASE,
)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0  # seconds
_MOST_TRIES = 3  # unless the service is busy


@dataclass
class Retries:
    """Of one call. A plain function holds its worker while it waits, so it waits only for a busy service."""

    seconds: float
    is_async: bool
    start: float = field(default_factory=time.monotonic)
    tries: int = 0
    resumed: float = 0.0  # when the latest try began, from the start

    def pause(self, error: BaseException) -> float | None:
        """Seconds until the next try, or None for no more."""
        self.tries += 1
        busy, spent = is_busy(error), time.monotonic() - self.start
        if not isinstance(error, Exception) or (not busy and self.tries >= _MOST_TRIES):
            return None
        longest = min(_FIRST_PAUSE * 2 ** (self.tries - 1), _LONGEST_PAUSE, self.seconds / 8)
        pause = max(longest * random.SystemRandom().uniform(0.5, 1), _asked_for(error))
        pause = pause if busy or self.is_async else 0.0
        took, self.resumed = spent - self.resumed, spent + pause
        return pause if self.resumed + took < 0.9 * self.seconds else None  # the error beats a time-out


def is_busy(error: BaseException) -> bool:
    """By the status that HTTP clients put on their errors, or else by the error's name or words."""
    holders = (error, getattr(error, "response", None))
    statuses = (
        getattr(holder, name, None) for holder in holders for name in ("status_code", "status", "code")
    )
    words = "" if isinstance(error, ValueError | LookupError) else error  # those may quote the response
    return (
        isinstance(error, ConnectionError | TimeoutError)
        or any(_BUSY_STATUS.fullmatch(str(status)) for status in statuses)
        or bool(_BUSY_TEXT.search(f"{type(error).__name__} {words}"))
    )


def _asked_for(error: BaseException) -> float:
    for holder in (error, getattr(error, "response", None)):
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            return float(holder.headers["Retry-After"])  # type: ignore[union-attr]
    return 0.0
