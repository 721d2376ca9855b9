"""The driver's side of a weight sync: who takes part, the verification, and what follows a failure."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any

from pepo_workers.cluster.engine_pool import EnginePool, Prepare
from pepo_workers.cluster.learner_pool import LearnerPool
from pepo_workers.cluster.workers import GRACE_SECONDS, Cluster, EngineLost, Worker, results
from pepo_workers.placement import Placement
from pepo_workers.specs import EngineSpec, Link
from pepo_workers.sync.channel import verify


class WeightSync:
    def __init__(
        self,
        cluster: Cluster,
        placement: Placement,
        spec: EngineSpec,
        engines: EnginePool,
        learners: LearnerPool,
    ) -> None:
        self._cluster, self._engines, self._learners = cluster, engines, learners
        self._width = spec.tensor_parallel
        self._link = Link(
            store="",
            size=0,
            backend=_backend(placement, cluster),
            dtype=spec.dtype,
            buckets=learners.workers[0].call("layout").result(),
        )
        self._linked: list[Worker] = []
        self._version: int | None = None  # None while the engines hold the weights that they started with
        engines.prepare = self._restore
        if not cluster.in_process:  # a transport that cannot work should say so before the first step
            self._with_every_engine(self._connect)

    def publish(self, version: int) -> None:
        if self._cluster.in_process:
            self._engines.run("load", results(self._learners.call("weights"))[0], version)
            return
        with self._engines.lock:
            self._with_every_engine(partial(self._transfer, version, "send", self._learners.workers))
            self._version = version

    def _with_every_engine(self, collective: Prepare) -> None:
        with self._engines.lock:
            self._engines.run("ping")  # one that died while idle is replaced alone
            try:
                collective(self._engines.workers)
            except EngineLost as loss:  # a broadcast that broke off leaves the other engines half loaded
                self._engines.replace(range(len(self._engines.workers)), loss, collective)

    def _restore(self, engines: Sequence[Worker]) -> None:
        """From the first learner's copy of the last sync: its own weights may be some updates further on."""
        if self._version is not None:
            self._transfer(self._version, "resend", self._learners.workers[:1], engines)

    def _transfer(
        self, version: int, how: str, learners: Sequence[Worker], engines: Sequence[Worker]
    ) -> None:
        if self._linked != list(engines):
            self._connect(engines)
        receiving = [engine.call("receive", version) for engine in engines]
        replies = self._join(engines, receiving, [learner.call(how) for learner in learners])
        verify(self._link, sent=replies[len(engines)], received=replies[: len(engines)])

    def _connect(self, engines: Sequence[Worker]) -> None:
        link = replace(self._link, store=self._cluster.store(), size=1 + len(engines) * self._width)
        joining = [engine.call("connect", link, 1 + i * self._width) for i, engine in enumerate(engines)]
        self._join(engines, joining, [self._learners.workers[0].call("connect", link)])
        self._linked = list(engines)

    def _join(
        self, engines: Sequence[Worker], theirs: list[Future[Any]], learners: list[Future[Any]]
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


def _backend(placement: Placement, cluster: Cluster) -> str:
    if placement.shared:
        return "memory" if cluster.one_machine else "gloo"
    return "nccl" if placement.device == "cuda" else "gloo"
