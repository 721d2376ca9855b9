"""The learner pool, as the driver sees it."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Concatenate, TypeVar

from pepo_rl.records import Floats, MicroBatch, PackedRow, Scorer, Sums
from pepo_workers.cluster.workers import (
    GRACE_SECONDS,
    P,
    T,
    Worker,
    WorkerLost,
    results,
)
from pepo_workers.learner.learner import Learner

Item = TypeVar("Item")


class LearnerPool:
    def __init__(self, workers: Sequence[Worker[Learner]]) -> None:
        """The workers have started."""
        self.workers, self.ranks = workers, len(workers)
        self._closing = False
        self._latest: list[Future[Any]] = []
        self.peak_flops = sum(results(self.call(Learner.peak_flops)))

    @property
    def sound(self) -> bool:
        """Every rank has answered the last call."""
        return all(reply.done() and not reply.exception() for reply in self._latest)

    def score(
        self, rounds: Sequence[Sequence[PackedRow]], temperature: float, scorer: Scorer = "policy"
    ) -> list[list[Floats]]:
        return [
            list(scores)
            for scores in zip(*self._deal(Learner.score, rounds, temperature, scorer), strict=True)
        ]

    def accumulate(self, rounds: Sequence[Sequence[MicroBatch]]) -> Sums:
        return sum(self._deal(Learner.accumulate, rounds), Sums())

    def apply(self, denominator: int, decay: float = 1.0) -> tuple[float, float]:
        return results(self.call(Learner.apply, denominator, decay))[0]

    def save(self, folder: Path) -> None:
        results(self.call(Learner.save, folder.resolve()))

    def saved(self) -> dict[str, str] | None:
        """Polls, because a blocking call would hold up the next step's calls to that learner."""
        while True:
            replies = [worker.call(Learner.saved) for worker in self.workers]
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
        self._closing = True

    def restore(self, folder: Path) -> None:
        results(self.call(Learner.restore, folder.resolve()))

    def export(self, folder: Path) -> None:
        results(self.call(Learner.export, folder.resolve()))

    def export_adapter(self, folder: Path) -> None:
        results(self.call(Learner.export_adapter, folder.resolve()))

    def call(
        self, method: Callable[Concatenate[Learner, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[T]]:
        self._latest = [worker.call(method, *args, **kwargs) for worker in self.workers]
        return self._latest

    def _deal(
        self,
        method: Callable[Concatenate[Learner, Sequence[Item], P], T],
        rounds: Sequence[Sequence[Item]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]:
        by_rank = zip(*rounds, strict=True)
        self._latest = [
            w.call(method, share, *args, **kwargs) for w, share in zip(self.workers, by_rank, strict=True)
        ]
        return results(self._latest)
