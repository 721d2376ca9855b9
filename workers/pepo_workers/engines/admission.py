"""Decides when a response may start, so that the running ones do not outgrow the KV cache.

vLLM starts whatever fits now, and later drops some responses' cache to let the others grow. This looks
ahead instead. Every running response gains a token a pass, and ends as recent ones have ended. Until
some have, each is expected to reach its limit.
"""

from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from pepo_rl.records import Floats, Request

_POINTS = 64  # at which the future is looked at
_REMEMBERED = 2048  # lengths
_DOUBT = 4  # responses that are imagined never to stop, so that a few short ones prove little
_DEVIATIONS = 3.0  # of margin. Siblings have like lengths, so this is fewer than it seems


class Progress(NamedTuple):
    """Of a response that has started."""

    request: Request
    generated: int


class Admission:
    def __init__(self, capacity: int, slack: int, max_sequences: int) -> None:
        """`capacity` is the cache's, in tokens. A response can hold `slack` tokens more than it has."""
        self._capacity, self._slack, self._max_sequences = capacity, slack, max_sequences
        self._waiting: deque[tuple[Request, int]] = deque()
        self._lengths: deque[tuple[int, bool]] = deque(maxlen=_REMEMBERED)
        self._last: Request | None = None
        self._passes_to_wait = 0
        self.unbegun: dict[int, Request] = {}  # none of whose responses has started
        self.has_room = True  # nothing waits, and another response could start

    def add(self, request: Request) -> None:
        self._waiting += ((request, sample) for sample in range(len(request.seeds)))
        self.unbegun[request.key] = self._last = request
        self._passes_to_wait, self.has_room = 0, False

    def drop(self, keys: Collection[int]) -> None:
        self._waiting = deque(entry for entry in self._waiting if entry[0].key not in keys)
        self.unbegun = {key: request for key, request in self.unbegun.items() if key not in keys}
        self._passes_to_wait = 0

    def ended(self, length: int, stopped: bool) -> None:
        self._lengths.append((length, stopped))
        self._passes_to_wait = min(self._passes_to_wait, 2)

    def forget_lengths(self) -> None:
        self._lengths.clear()

    def due(self, passes: int = 1) -> bool:
        """Told of the passes since the last call. Little changes until a response ends or arrives."""
        self._passes_to_wait -= passes
        return self._passes_to_wait < 0

    def admit(self, running: Sequence[Progress]) -> list[tuple[Request, int]]:
        """The requests and samples to start now, in the order of their arrival. One always runs."""
        self._passes_to_wait = 32
        if not self._last:
            return []
        requests = [self._last, *(progress.request for progress in running), *self.unbegun.values()]
        longest = max(request.sampling.max_new_tokens for request in requests)
        forecast = _Forecast(running, self._lengths, longest, self._slack)

        def fits(request: Request, count: int) -> bool:
            return not count or (count < self._max_sequences and forecast.add(request) <= self._capacity)

        admitted: list[tuple[Request, int]] = []
        if not running and self._waiting:
            forecast.add(self._waiting[0][0])
        while self._waiting and fits(self._waiting[0][0], len(running) + len(admitted)):
            admitted.append(self._waiting.popleft())
            self.unbegun.pop(admitted[-1][0].key, None)
        self.has_room = not self._waiting and fits(self._last, len(running) + len(admitted))
        return admitted


class _Forecast:
    """The tokens that the cache will hold in each of `_POINTS` stretches of passes."""

    def __init__(
        self, running: Sequence[Progress], lengths: Collection[tuple[int, bool]], longest: int, slack: int
    ) -> None:
        self._stride, self._slack = -(-longest // _POINTS), slack
        generated = np.array([progress.generated for progress in running], int)
        limits = np.array([progress.request.sampling.max_new_tokens for progress in running], int)
        self._survival = _survival(lengths, generated, self._stride)
        self._prompts = {progress.request.key: len(progress.request.prompt_ids) for progress in running}
        self._prompt_tokens = sum(self._prompts.values())  # siblings share theirs
        self._moments = self._holdings(generated, limits)
        self._fresh: dict[int, Floats] = {}  # what a new response adds, by its limit

    def add(self, request: Request) -> float:
        """Starts one response, and returns the most that the cache is then likely to hold."""
        if request.key not in self._prompts:
            self._prompts[request.key] = len(request.prompt_ids)
            self._prompt_tokens += len(request.prompt_ids)
        if (limit := request.sampling.max_new_tokens) not in self._fresh:
            self._fresh[limit] = self._holdings(np.array([0]), np.array([limit]))
        self._moments += self._fresh[limit]
        mean, variance, most = self._moments
        return self._prompt_tokens + np.minimum(mean + _DEVIATIONS * np.sqrt(variance), most).max()

    def _holdings(self, generated: np.ndarray, limits: np.ndarray) -> Floats:
        """[3, points]: the mean, the variance and the most of what these responses will hold."""
        now, limits = generated[:, None], limits[:, None]
        then = now + self._stride * np.arange(_POINTS)
        sizes = (np.minimum(then + self._stride, limits) + self._slack) * (then < limits)
        alive = (
            self._survival[np.minimum(then // self._stride, _POINTS)] / self._survival[now // self._stride]
        )
        return np.stack([alive * sizes, alive * (1 - alive) * sizes**2, sizes]).sum(1)


def _survival(lengths: Collection[tuple[int, bool]], generated: np.ndarray, stride: int) -> Floats:
    """Kaplan and Meier's chance of reaching each multiple of the stride. What has not stopped is censored."""
    ends, stopped = np.array(lengths, int).reshape(-1, 2).T

    def count(values: np.ndarray) -> np.ndarray:
        return np.bincount(np.minimum(values // stride, _POINTS), minlength=_POINTS + 1)

    at_risk = count(np.concatenate([ends, generated]))[::-1].cumsum()[::-1]
    return np.cumprod(np.append(1, 1 - count(ends[stopped == 1]) / (at_risk + _DOUBT)))
