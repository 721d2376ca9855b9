"""The rollout pool, as the driver sees it. It deals out requests, and replaces lost engines."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Concatenate

from pepo_rl.errors import RunError
from pepo_rl.records import Completion, Floats, Ids, Request
from pepo_workers.cluster.workers import (
    GRACE_SECONDS,
    EngineLost,
    P,
    Role,
    T,
    Worker,
    results,
)
from pepo_workers.engines.protocol import Engine
from pepo_workers.engines.runner import EngineRunner
from pepo_workers.specs import EngineSpec

log = logging.getLogger(__name__)

_REMEMBERED = 1 << 14

EngineWorker = Worker[EngineRunner]
Outcome = Future[tuple[Completion, ...]]
Prepare = Callable[[Sequence[EngineWorker]], None]


class EnginePool:
    def __init__(
        self,
        launch: Callable[[Role], EngineWorker],
        roles: Sequence[Role],
        spec: EngineSpec,
        max_restarts: int,
    ) -> None:
        """Returns while the engines are still starting; `wait_until_started` waits for them."""
        self._launch, self._spec, self._max_restarts, self._restarts = launch, spec, max_restarts, 0
        self.workers = [launch(role) for role in roles]
        self._starting = [worker.start(spec) for worker in self.workers]
        self.prepare: Prepare = lambda _: None  # gives fresh engines the current weights
        self.lock = threading.RLock()  # held while engines are called or replaced
        self._state_lock = threading.Lock()  # guards the fields below
        self._outcomes: dict[int, Outcome] = {}
        self._shares: list[dict[int, Request]] = [{} for _ in roles]  # what a replacement must be given
        self._homes: OrderedDict[int | None, int] = OrderedDict()  # the engines of recent first turns
        self._failure: BaseException | None = None

    def wait_until_started(self) -> None:
        with self.lock:
            for index, starting in enumerate(self._starting):
                try:
                    starting.result()
                    self._watch(index)
                except EngineLost as loss:
                    self.replace([index], loss)

    def submit(self, requests: Sequence[Request]) -> list[Outcome]:
        """Each request goes to the engine with the fewest, so all work on the earliest update first.

        A later turn goes to the engine that has its episode in the cache.
        """
        if self._spec.deterministic:  # rounding depends on a batch's members, so timing must not mix them
            wait(list(self._outcomes.values()))
        outcomes: list[Outcome] = [Future() for _ in requests]
        dealt: list[list[Request]] = [[] for _ in self.workers]
        with self.lock:
            with self._state_lock:
                if self._failure:
                    raise self._failure
                if not self._outcomes:
                    self._shares = [{} for _ in self.workers]
                for request, outcome in zip(requests, outcomes, strict=True):
                    index = self._homes.get(request.follows, -1)
                    if index < 0:
                        index = min(range(len(dealt)), key=lambda index: len(self._shares[index]))
                        if request.follows is not None:  # a group whose episodes each have their own prompt
                            self._remember_home(request.follows, index)
                    self._outcomes[request.key], self._shares[index][request.key] = outcome, request
                    dealt[index].append(request)
            calls = [own.call(Engine.submit, share) for own, share in zip(self.workers, dealt, strict=True)]
            for index, call in enumerate(calls):
                try:
                    call.result()
                except EngineLost as loss:
                    self.replace([index], loss)
        return outcomes

    def score(self, prompt_ids: Ids, response_ids: Ids) -> list[Floats]:
        return self.run(Engine.score, prompt_ids, response_ids)

    def run(
        self, method: Callable[Concatenate[EngineRunner, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Calls every engine, and replaces lost ones. Not for collectives, which hang on a lost peer."""
        with self.lock:
            if self._failure:
                raise self._failure
            calls = [worker.call(method, *args, **kwargs) for worker in self.workers]
            for index in range(len(calls)):
                while isinstance(loss := calls[index].exception(), EngineLost):
                    self.replace([index], loss)
                    calls[index] = self.workers[index].call(method, *args, **kwargs)
            return results(calls)

    def replace(self, indices: Sequence[int], loss: EngineLost, prepare: Prepare | None = None) -> None:
        """Starts these engines afresh, and gives them weights and their unfinished work. Hold the lock."""
        while True:
            if self._failure:
                raise self._failure
            if self._restarts == self._max_restarts:
                raise RunError(f"{loss}. No restart is left (cluster.max_restarts={self._max_restarts})")
            self._restarts += 1
            log.warning("%s. Replacing it (%d of %d)", loss, self._restarts, self._max_restarts)
            for index in indices:
                self.workers[index].kill()
                self.workers[index] = self._launch(self.workers[index].role)
            fresh = [self.workers[index] for index in indices]
            try:
                results([worker.start(self._spec) for worker in fresh])
                (prepare or self.prepare)(fresh)
                with self._state_lock:
                    shares = [list(self._shares[index].values()) for index in indices]
                results(
                    [worker.call(Engine.submit, share) for worker, share in zip(fresh, shares, strict=True)]
                )
                break
            except EngineLost as again:
                loss = again
        for index, share in zip(indices, shares, strict=True):
            log.info("Engine %d is back. Unfinished requests that it takes over: %d", index, len(share))
            self._watch(index)

    def abandon(self) -> None:
        """Drops what is being generated."""
        with self._state_lock:
            keys, self._outcomes, self._shares = list(self._outcomes), {}, [{} for _ in self.workers]
        if keys:  # after a failure, an engine may never answer
            wait(
                [worker.call(Engine.abort, keys) for worker in self.workers],
                0 if self._failure else GRACE_SECONDS,
            )

    def close(self) -> None:
        self._failure = self._failure or RunError("the engines are closed")
        self.abandon()

    def _watch(self, index: int) -> None:
        arguments = (index, self.workers[index])
        threading.Thread(target=self._collect, args=arguments, name="collector", daemon=True).start()

    def _collect(self, index: int, worker: EngineWorker) -> None:
        try:
            try:
                while not self._failure and (finished := worker.call(EngineRunner.poll).result()) is not None:
                    for key, completions in finished:
                        self._deliver(index, key, completions)
            except EngineLost as loss:
                # An idle engine is replaced when it is next called: until then a learner may hold its GPU.
                with self.lock:
                    if self.workers[index] is worker and self._shares[index].keys() & self._outcomes.keys():
                        self.replace([index], loss)
        except BaseException as error:
            with self._state_lock:
                self._failure, orphans, self._outcomes = self._failure or error, self._outcomes, {}
            for outcome in orphans.values():
                outcome.set_exception(error)

    def _remember_home(self, key: int, index: int) -> None:
        self._homes[key] = index
        if len(self._homes) > _REMEMBERED:
            self._homes.popitem(last=False)

    def _deliver(self, index: int, key: int, completions: tuple[Completion, ...]) -> None:
        with self._state_lock:
            outcome = self._outcomes.pop(key, None)
            if (request := self._shares[index].get(key)) and request.follows is None:
                self._remember_home(key, index)
            if not self._spec.deterministic:  # if deterministic, a replacement reruns the whole batch
                self._shares[index].pop(key, None)
        if outcome:
            outcome.set_result(completions)
