"""The rollout pool, as the driver sees it."""

import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from pepo_rl.records import Completion, Floats, Ids, Request
from pepo_workers.cluster.workers import Worker, results


class EnginePool:
    def __init__(self, workers: Sequence[Worker]) -> None:
        """The workers have started."""
        self.workers = workers
        self._turns = itertools.cycle(range(len(workers)))
        self._lock = threading.Lock()
        self._pending: dict[int, Future[tuple[Completion, ...]]] = {}
        self._failure: BaseException | None = None
        self._closed = False
        for worker in workers:
            threading.Thread(target=self._collect, args=(worker,), name="collector", daemon=True).start()

    def submit(self, requests: Sequence[Request]) -> list[Future[tuple[Completion, ...]]]:
        """Deals the requests out in turn, so that every engine works on the earliest update first."""
        futures: list[Future[tuple[Completion, ...]]] = [Future() for _ in requests]
        with self._lock:
            if self._failure:
                raise self._failure
            self._pending.update(
                (request.key, future) for request, future in zip(requests, futures, strict=True)
            )
        shares: list[list[Request]] = [[] for _ in self.workers]
        for request in requests:
            shares[next(self._turns)].append(request)
        results([worker.call("submit", share) for worker, share in zip(self.workers, shares, strict=True)])
        return futures

    def score(self, prompt_ids: Ids, response_ids: Ids) -> list[Floats]:
        return results(self.call("score", prompt_ids, response_ids))

    def call(self, method: str, *args: Any) -> list[Future[Any]]:
        return [worker.call(method, *args) for worker in self.workers]

    def close(self) -> None:
        """Stops what is being generated, without waiting: after a failure, an engine may never answer."""
        with self._lock:
            self._closed, keys = True, list(self._pending)
        if keys:
            self.call("abort", keys)

    def _collect(self, worker: Worker) -> None:
        try:
            while not self._closed and (finished := worker.call("poll").result()):
                for key, completions in finished:
                    with self._lock:
                        future = self._pending.pop(key, None)
                    if future:
                        future.set_result(completions)
        except BaseException as error:
            with self._lock:
                self._failure, orphans, self._pending = error, self._pending, {}
            for future in orphans.values():
                future.set_exception(error)
