"""The rollout pool, as the driver sees it. It keeps every engine busy, and replaces those that are lost."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait

from pepo_rl.errors import RunError
from pepo_rl.records import Completion, Floats, Ids, Request
from pepo_workers.cluster.workers import (
    ENGINE,
    GRACE_SECONDS,
    HOST,
    RUNNER,
    EngineLost,
    Method,
    P,
    Role,
    T,
    Worker,
    results,
)
from pepo_workers.engines.protocol import Report
from pepo_workers.specs import EngineSpec

log = logging.getLogger(__name__)

_REMEMBERED = 1 << 14

Outcome = Future[tuple[Completion, ...]]
Prepare = Callable[[Sequence[Worker]], None]


class EnginePool:
    def __init__(
        self, launch: Callable[[Role], Worker], roles: Sequence[Role], spec: EngineSpec, max_restarts: int
    ) -> None:
        """Returns while the engines are still starting; `wait_until_started` waits for them."""
        self._launch, self._spec, self._max_restarts, self._restarts = launch, spec, max_restarts, 0
        self.workers = [launch(role) for role in roles]
        self._starting = [worker.call(HOST.start, spec) for worker in self.workers]
        self.prepare: Prepare = lambda _: None  # gives fresh engines the current weights
        self.lock = threading.RLock()  # held while engines are called or replaced
        self._state_lock = threading.Lock()  # guards the fields below
        self._outcomes: dict[int, Outcome] = {}
        self._shares: list[dict[int, Request]] = [{} for _ in roles]  # what a replacement must be given
        self._reports = [Report([], 0, True, 0)] * len(roles)  # the latest of each engine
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
            self._hand_out(dict(enumerate(dealt)))
        return outcomes

    def score(self, prompt_ids: Ids, response_ids: Ids) -> list[Floats]:
        return self.run(ENGINE.score, prompt_ids, response_ids)

    def run(self, method: Method[P, T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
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
                results([worker.call(HOST.start, self._spec) for worker in fresh])
                (prepare or self.prepare)(fresh)
                with self._state_lock:
                    shares = [list(self._shares[index].values()) for index in indices]
                results(
                    [worker.call(ENGINE.submit, share) for worker, share in zip(fresh, shares, strict=True)]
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
                [worker.call(ENGINE.abort, keys) for worker in self.workers],
                0 if self._failure else GRACE_SECONDS,
            )

    def close(self) -> None:
        self._failure = self._failure or RunError("the engines are closed")
        self.abandon()

    def _hand_out(self, dealt: Mapping[int, list[Request]]) -> None:
        """The requests are in the engines' shares already. Hold the lock."""
        for index, share in dealt.items():
            if share:  # until it reports again
                self._reports[index] = Report([], 0, False, 0)
        calls = {index: self.workers[index].call(ENGINE.submit, share) for index, share in dealt.items()}
        for index, call in calls.items():
            try:
                call.result()
            except EngineLost as loss:
                self.replace([index], loss)

    def _rebalance(self) -> None:
        """Gives each engine that has room some of the groups that the busiest has not begun."""
        if self._spec.deterministic or not self.lock.acquire(timeout=0.2):
            return  # a sync or a replacement has the lock, and the next report will try again
        try:
            for taker in range(len(self.workers)):
                reports = list(self._reports)
                givers = [
                    (report.tokens_left, index) for index, report in enumerate(reports) if report.unbegun
                ]
                if reports[taker].has_room and givers and self._outcomes:
                    self._move(max(givers)[1], taker)
        finally:
            self.lock.release()

    def _move(self, giver: int, taker: int) -> None:
        try:
            keys = self.workers[giver].call(RUNNER.give_up, self._reports[taker].tokens_left).result()
        except EngineLost as loss:
            return self.replace([giver], loss)
        with self._state_lock:
            moved = [self._shares[giver].pop(key) for key in keys if key in self._shares[giver]]
            self._shares[taker].update((request.key, request) for request in moved)
        if moved:
            self._hand_out({taker: moved})

    def _watch(self, index: int) -> None:
        arguments = (index, self.workers[index])
        threading.Thread(target=self._collect, args=arguments, name="collector", daemon=True).start()

    def _collect(self, index: int, worker: Worker) -> None:
        try:
            try:
                while not self._failure and (report := worker.call(RUNNER.poll).result()) is not None:
                    self._reports[index] = report
                    for key, completions in report.finished:
                        self._deliver(index, key, completions)
                    if any(report.unbegun for report in self._reports):
                        self._rebalance()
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
