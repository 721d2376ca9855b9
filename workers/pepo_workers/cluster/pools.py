"""Starts both pools, syncs weights between them, and gives each its turn on shared devices."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from pepo_rl.config import Config
from pepo_workers.cluster.engine_pool import EnginePool
from pepo_workers.cluster.inline import inline_cluster
from pepo_workers.cluster.learner_pool import LearnerPool
from pepo_workers.cluster.local_ray import local_ray
from pepo_workers.cluster.workers import Cluster, Role, results
from pepo_workers.placement import Placement
from pepo_workers.specs import EngineSpec, LearnerSpec, Link
from pepo_workers.transfer import verify


class WorkerPools:
    def __init__(
        self,
        cluster: Cluster,
        placement: Placement,
        spec: EngineSpec,
        engines: EnginePool,
        learners: LearnerPool,
    ) -> None:
        self.engines, self.learners, self.shared = engines, learners, placement.shared
        self._in_process, self._engines_asleep = cluster.in_process, False
        if self._in_process:
            return
        self._link = Link(
            store=str(cluster.scratch / "weights"),
            size=1 + placement.engines * spec.tensor_parallel,
            backend="nccl" if placement.device == "cuda" and not placement.shared else "gloo",
            dtype=spec.dtype,
            buckets=learners.workers[0].call("layout").result(),
        )
        joining = [
            w.call("connect", self._link, 1 + i * spec.tensor_parallel) for i, w in enumerate(engines.workers)
        ]
        results(joining + learners.call("connect", self._link))

    def learners_turn(self) -> None:
        if self.shared and not self._engines_asleep:
            results(self.engines.call("sleep"))
            results(self.learners.call("wake"))
            self._engines_asleep = True

    def engines_turn(self) -> None:
        if self._engines_asleep:
            results(self.learners.call("sleep"))
            results(self.engines.call("wake"))
            self._engines_asleep = False

    def sync(self, version: int) -> None:
        self.engines_turn()
        if self._in_process:
            results(self.engines.call("load", results(self.learners.call("weights"))[0], version))
            return
        replies = results(self.engines.call("receive", version) + self.learners.call("send"))
        engines = len(self.engines.workers)
        verify(self._link, sent=replies[engines], received=replies[:engines])


def open_cluster(config: Config, placement: Placement) -> AbstractContextManager[Cluster]:
    if config.cluster.mode == "inline":
        return inline_cluster(placement)
    return local_ray(placement, config.rollout.tensor_parallel)


@contextmanager
def open_engines(config: Config, placement: Placement, spec: EngineSpec, logs: Path) -> Iterator[EnginePool]:
    logs.mkdir(parents=True, exist_ok=True)
    with open_cluster(config, placement) as cluster:
        workers = [
            cluster.worker(Role("engine", index, logs.resolve())) for index in range(placement.engines)
        ]
        results([worker.call("start", spec) for worker in workers])
        with closing(EnginePool(workers)) as engines:
            yield engines


@contextmanager
def open_pools(config: Config, placement: Placement, spec: EngineSpec, logs: Path) -> Iterator[WorkerPools]:
    logs.mkdir(parents=True, exist_ok=True)
    with open_cluster(config, placement) as cluster:
        learners = [
            cluster.worker(Role("learner", rank, logs.resolve())) for rank in range(placement.learners)
        ]
        engines = [
            cluster.worker(Role("engine", index, logs.resolve())) for index in range(placement.engines)
        ]
        store = str(cluster.scratch / "learners")
        starting = [
            learner.call(
                "start", LearnerSpec(config, spec.path, placement.device, rank, len(learners), store)
            )
            for rank, learner in enumerate(learners)
        ]
        takes_turns = placement.shared and placement.device == "cuda"
        if not takes_turns:
            starting += [engine.call("start", spec) for engine in engines]
        results(starting)
        learner_pool = LearnerPool(learners)
        if (
            takes_turns
        ):  # vLLM sizes its cache by watching the GPU's memory, so nothing else may be allocating
            results(learner_pool.call("sleep"))
            results([engine.call("start", spec) for engine in engines])
        with closing(EnginePool(engines)) as engine_pool:
            yield WorkerPools(cluster, placement, spec, engine_pool, learner_pool)
