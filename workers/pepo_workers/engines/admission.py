"""Decides when a response may start, so that the running ones do not outgrow the KV cache.

vLLM starts whatever fits now, and later drops some responses' cache to let the others grow. This looks
ahead instead. Every running response gains a token a pass, and ends as recent ones have ended. Until
some have, each is expected to reach its limit.
"""

import bisect
from collections import deque
from collections.abc import Collection, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from pepo_rl.records import Floats, Request

_POINTS = 64  # at which the future is looked at
_REMEMBERED = 2048  # lengths
_DOUBT = 4  # responses that are imagined never to stop, so that a few short ones prove little
_DEVIATIONS = 4.0  # of margin. Siblings have like lengths, so this is fewer than it seems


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
        if request.follows is None:
            self._waiting += ((request, sample) for sample in range(len(request.seeds)))
        else:  # a later turn keeps its episode's place, so it starts while its cache is still there
            bisect.insort(self._waiting, (request, 0), key=lambda entry: entry[0].origin)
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

        room = self._max_sequences - len(running)
        ahead = [request for request, _ in islice(self._waiting, max(room, 0))]
        peaks = forecast.peaks([*ahead, self._last])
        count = int((peaks[: len(ahead)] <= self._capacity).sum())
        admitted = [self._waiting.popleft() for _ in range(max(count, bool(ahead and not running)))]
        for request, _ in admitted:
            self.unbegun.pop(request.key, None)
        self.has_room = not self._waiting and len(ahead) < room and bool(peaks[-1] <= self._capacity)
        self.has_room |= not (running or admitted)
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
        self._running = self._holdings(generated, limits).sum(1)

    def peaks(self, requests: Sequence[Request]) -> Floats:
        """The most that the cache is likely to hold, as a response to each of these is started in turn."""
        prompts, tokens = dict(self._prompts), [sum(self._prompts.values())]  # siblings share theirs
        for request in requests:
            tokens.append(tokens[-1] + len(request.prompt_ids) * (request.key not in prompts))
            prompts[request.key] = 0
        limits, kinds = np.unique(
            [request.sampling.max_new_tokens for request in requests], return_inverse=True
        )
        fresh = self._holdings(np.zeros_like(limits), limits)[:, kinds]
        mean, variance, most = self._running[:, None] + fresh.cumsum(1)
        return tokens[1:] + np.minimum(mean + _DEVIATIONS * np.sqrt(variance), most).max(1)

    def _holdings(self, generated: np.ndarray, limits: np.ndarray) -> Floats:
        """[3, responses, points]: the mean, the variance and the most of what each will hold."""
        now, limits = generated[:, None], limits[:, None]
        then = now + self._stride * np.arange(_POINTS)
        sizes = (np.minimum(then + self._stride, limits) + self._slack) * (then < limits)
        alive = (
            self._survival[np.minimum(then // self._stride, _POINTS)] / self._survival[now // self._stride]
        )
        return np.stack([alive * sizes, alive * (1 - alive) * sizes**2, sizes])


def _survival(lengths: Collection[tuple[int, bool]], generated: np.ndarray, stride: int) -> Floats:
    """Kaplan and Meier's chance of reaching each multiple of the stride. What has not stopped is censored."""
    ends, stopped = np.array(lengths, int).reshape(-1, 2).T

    def count(values: np.ndarray) -> np.ndarray:
        return np.bincount(np.minimum(values // stride, _POINTS), minlength=_POINTS + 1)

    at_risk = count(np.concatenate([ends, generated]))[::-1].cumsum()[::-1]
    return np.cumprod(np.append(1, 1 - count(ends[stopped == 1]) / (at_risk + _DOUBT)))
