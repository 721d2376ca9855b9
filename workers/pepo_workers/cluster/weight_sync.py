"""The driver's side of a weight sync: who takes part, the verification, and what follows a failure."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import replace
from functools import partial
from typing import Any

from pepo_rl.errors import RunError
from pepo_workers.cluster.engine_pool import EnginePool, EngineWorker, Prepare
from pepo_workers.cluster.interconnect import report_sync
from pepo_workers.cluster.learner_pool import LearnerPool
from pepo_workers.cluster.workers import (
    GRACE_SECONDS,
    Cluster,
    EngineLost,
    Worker,
    results,
)
from pepo_workers.engines.protocol import Engine
from pepo_workers.engines.runner import EngineRunner
from pepo_workers.learner.learner import Learner
from pepo_workers.planning.placement import Placement
from pepo_workers.specs import CONNECT_SECONDS, EngineSpec, Link, not_connected
from pepo_workers.sync.channel import verify

log = logging.getLogger(__name__)

Senders = dict[int, Link]  # by learner
Receivers = dict[EngineWorker, tuple[Link, int]]  # with the rank of the engine's first device


class WeightSync:
    def __init__(
        self,
        cluster: Cluster,
        placement: Placement,
        spec: EngineSpec,
        engines: EnginePool,
        learners: LearnerPool,
        restarts: bool,
    ) -> None:
        self._cluster, self._engines, self._learners = cluster, engines, learners
        self._width, self._shared = spec.tensor_parallel, placement.shared
        self._backends = transports(placement, self._width)
        buckets = learners.workers[0].call(Learner.layout).result()
        self._link = Link("", 0, "", spec.dtype, buckets, keeps=restarts and not placement.shared)
        self._linked: list[EngineWorker] = []
        self._version: int | None = None  # None while the engines hold the weights that they started with
        self._timed = False
        engines.prepare = self._restore
        # A transport that cannot work should say so before the first step.
        if engines.workers and not cluster.in_process:
            self._with_every_engine(self._connect)

    @property
    def backend(self) -> str:
        return self._backends[0]

    def publish(self, version: int) -> None:
        if not self._engines.workers:
            return
        if self._cluster.in_process:
            self._engines.run(Engine.load, results(self._learners.call(Learner.weights))[0], version)
            return
        with self._engines.lock:
            began = time.monotonic()
            self._with_every_engine(partial(self._transfer, version, Learner.send, self._learners.workers))
            self._version = version
        if not self._timed and self.backend == "nccl":
            self._timed = True
            report_sync(self._link, time.monotonic() - began)

    def _with_every_engine(self, collective: Prepare) -> None:
        with self._engines.lock:
            self._engines.run(EngineRunner.ping)  # one that died while idle is replaced alone
            try:
                collective(self._engines.workers)
            except EngineLost as loss:  # a broadcast that broke off leaves the other engines half loaded
                self._engines.replace(range(len(self._engines.workers)), loss, collective)

    def _restore(self, engines: Sequence[EngineWorker]) -> None:
        if self._version is None:
            return
        if self._shared:  # while engines generate, the learners rest at the last sync
            self._transfer(self._version, Learner.send, self._learners.workers, engines)
        else:  # from the first learner's copy: its own weights may be some updates further on
            self._transfer(self._version, Learner.resend, self._learners.workers[:1], engines)

    def _transfer(
        self,
        version: int,
        how: Callable[[Learner], list[int]],
        learners: Sequence[Worker[Learner]],
        engines: Sequence[EngineWorker],
    ) -> None:
        if self._linked != list(engines):
            self._connect(engines)
        receiving = [engine.call(Engine.receive, version) for engine in engines]
        replies = self._join(engines, receiving, [learner.call(how) for learner in learners])
        # Against one sender's checksums, which also finds learners that differ.
        verify(self._link, sent=next(filter(None, replies[len(engines) :])), received=replies[: len(engines)])

    def _connect(self, engines: Sequence[EngineWorker]) -> None:
        while fault := self._try(engines):
            failed = self._backends.pop(0)
            log.warning("weights cannot pass by %s (%s), so they pass by %s", failed, fault, self.backend)
        self._linked = list(engines)

    def _try(self, engines: Sequence[EngineWorker]) -> str | None:
        if not (routes := self._routes(engines)):
            return "an engine has no learner on its node"
        senders, receivers = routes
        joining = [engine.call(Engine.connect, *receivers[engine]) for engine in engines]
        # Only the first sends between pools of their own, where the rest may be busy with an update.
        learners = self._learners.workers[: None if self._shared else 1]
        offering = [learner.call(Learner.connect, senders.get(rank)) for rank, learner in enumerate(learners)]
        if not self._linked:  # later, a learner may be busy for longer
            self._refuse_to_hang(joining + offering)
        return next(filter(None, self._join(engines, joining, offering)), None)

    def _refuse_to_hang(self, calls: list[Future[Any]]) -> None:
        done, waiting = wait(calls, CONNECT_SECONDS, FIRST_EXCEPTION)
        if waiting and not any(call.exception() for call in done):
            raise RunError(not_connected("the pools", self.backend))

    def _routes(self, engines: Sequence[EngineWorker]) -> tuple[Senders, Receivers] | None:
        width = self._width

        def new_link(count: int) -> Link:
            store = self._cluster.store()
            return replace(self._link, store=store, size=1 + count * width, backend=self.backend)

        if self.backend == "ipc":  # learner n shares its GPU with the engines' nth device
            link, firsts = new_link(len(engines)), {engine: engine.role.index * width for engine in engines}
            senders = {n: link.pair(1 + n) for first in firsts.values() for n in range(first, first + width)}
            return senders, {engine: (link, 1 + first) for engine, first in firsts.items()}
        audiences = {0: list(engines)}
        if self.backend == "memory":  # a node's first learner serves its engines
            nodes = self._join(
                engines, *([own.node() for own in pool] for pool in (engines, self._learners.workers))
            )
            theirs, ours, audiences = nodes[: len(engines)], nodes[len(engines) :], {}
            if not set(theirs) <= set(ours):
                return None
            for engine, node in zip(engines, theirs, strict=True):
                audiences.setdefault(ours.index(node), []).append(engine)
        senders = {learner: new_link(len(audience)) for learner, audience in audiences.items()}
        return senders, {
            engine: (senders[learner], 1 + place * width)
            for learner, audience in audiences.items()
            for place, engine in enumerate(audience)
        }

    def _join(
        self, engines: Sequence[EngineWorker], theirs: list[Future[Any]], learners: list[Future[Any]]
    ) -> list[Any]:
        try:
            return results(theirs + learners)
        except EngineLost as loss:
            for engine in engines:  # which closes the connections that the learner may be waiting on
                engine.kill()
            if wait(learners, GRACE_SECONDS).not_done:  # NCCL does not notice a closed connection
                raise self._learners.workers[0].role.lost(
                    f"it is stuck in a sync, as {loss}", gone=False
                ) from loss
            results(learners)
            raise


def transports(placement: Placement, width: int) -> list[str]:
    """The ways to pass weights, the best first. NCCL refuses two ranks on one GPU."""
    on_gpus = placement.device == "cuda"
    if not placement.shared:
        return ["nccl" if on_gpus else "gloo"]
    paired = on_gpus and placement.learners >= placement.engines * width
    return ["ipc"] * paired + ["memory", "gloo"]
