"""The learner pool, as the driver sees it."""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from pepo_rl.records import Floats, MicroBatch, PackedRow, Sums
from pepo_workers.cluster.workers import Worker, results


class LearnerPool:
    def __init__(self, workers: Sequence[Worker]) -> None:
        """The workers have started."""
        self.workers, self.ranks = workers, len(workers)
        self.peak_flops = sum(results(self.call("peak_flops")))

    def score(self, rounds: Sequence[Sequence[PackedRow]], temperature: float) -> list[list[Floats]]:
        return [list(scores) for scores in zip(*self._deal("score", rounds, temperature), strict=True)]

    def accumulate(self, rounds: Sequence[Sequence[MicroBatch]]) -> Sums:
        return sum(self._deal("accumulate", rounds), Sums())

    def apply(self, denominator: int) -> tuple[float, float]:
        return results(self.call("apply", denominator))[0]

    def save(self, folder: Path) -> None:
        results(self.call("save", folder.resolve()))

    def restore(self, folder: Path) -> None:
        results(self.call("restore", folder.resolve()))

    def export(self, folder: Path) -> None:
        results(self.call("export", folder.resolve()))

    def call(self, method: str, *args: Any) -> list[Future[Any]]:
        return [worker.call(method, *args) for worker in self.workers]

    def _deal(self, method: str, rounds: Sequence[Sequence[Any]], *args: Any) -> list[Any]:
        by_rank = zip(*rounds, strict=True)
        return results([w.call(method, share, *args) for w, share in zip(self.workers, by_rank, strict=True)])
