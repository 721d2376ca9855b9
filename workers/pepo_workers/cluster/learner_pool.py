"""The learner pool, as the driver sees it."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from pepo_rl.records import Floats, MicroBatch, PackedRow, Sums
from pepo_workers.cluster.workers import (
    GRACE_SECONDS,
    LEARNER,
    Method,
    P,
    T,
    Worker,
    WorkerLost,
    results,
)


class LearnerPool:
    def __init__(self, workers: Sequence[Worker]) -> None:
        """The workers have started."""
        self.workers, self.ranks = workers, len(workers)
        self._closing = False
        self._latest: list[Future[Any]] = []
        self.peak_flops = sum(results(self.call(LEARNER.peak_flops)))

    @property
    def sound(self) -> bool:
        """Every rank has answered the last call."""
        return all(reply.done() and not reply.exception() for reply in self._latest)

    def score(
        self, rounds: Sequence[Sequence[PackedRow]], temperature: float, reference: bool = False
    ) -> list[list[Floats]]:
        return [
            list(scores)
            for scores in zip(*self._deal(LEARNER.score, rounds, temperature, reference), strict=True)
        ]

    def accumulate(self, rounds: Sequence[Sequence[MicroBatch]]) -> Sums:
        return sum(self._deal(LEARNER.accumulate, rounds), Sums())

    def apply(self, denominator: int, decay: float = 1.0) -> tuple[float, float]:
        return results(self.call(LEARNER.apply, denominator, decay))[0]

    def save(self, folder: Path) -> None:
        results(self.call(LEARNER.save, folder.resolve()))

    def saved(self) -> dict[str, str] | None:
        """Polls, because a blocking call would hold up the next step's calls to that learner."""
        while True:
            replies = [worker.call(LEARNER.saved) for worker in self.workers]
            while wait(replies, GRACE_SECONDS).not_done:
                if self._closing:  # it is stuck in a collective whose peer has died
                    return None
            errors = [reply.exception() for reply in replies]
            if any(isinstance(error, WorkerLost) and error.gone for error in errors):
                return None
            if all(error or reply.result() is not None for reply, error in zip(replies, errors, strict=True)):
                return {
                    name: checksum for reply in replies for name, checksum in (reply.result() or {}).items()
                }
            time.sleep(0.02)

    def close(self) -> None:
        """Marks the pool as closing, so that `saved` stops waiting for a stuck learner."""
        self._closing = True

    def restore(self, folder: Path) -> None:
        results(self.call(LEARNER.restore, folder.resolve()))

    def export(self, folder: Path) -> None:
        results(self.call(LEARNER.export, folder.resolve()))

    def call(self, method: Method[P, T], *args: P.args, **kwargs: P.kwargs) -> list[Future[T]]:
        self._latest = [worker.call(method, *args, **kwargs) for worker in self.workers]
        return self._latest

    def _deal(self, method: Callable[..., T], rounds: Sequence[Sequence[Any]], *args: Any) -> list[T]:
        by_rank = zip(*rounds, strict=True)
        self._latest = [w.call(method, share, *args) for w, share in zip(self.workers, by_rank, strict=True)]
        return results(self._latest)
