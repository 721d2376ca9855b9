"""Starts both pools, and gives each its turn on shared devices."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from statistics import fmean

from pepo_rl.algorithm.objective import needs_reference
from pepo_rl.config.schema import Config
from pepo_rl.errors import RunError
from pepo_rl.records import Usage
from pepo_rl.user_code.loading import source_digest
from pepo_workers.cluster.compiler import check_compilers, missing_for_triton
from pepo_workers.cluster.engine_pool import EnginePool
from pepo_workers.cluster.inline import inline_cluster
from pepo_workers.cluster.interconnect import report_reduction
from pepo_workers.cluster.joined_ray import joined_ray
from pepo_workers.cluster.learner_pool import LearnerPool
from pepo_workers.cluster.local_ray import local_ray
from pepo_workers.cluster.weight_sync import WeightSync
from pepo_workers.cluster.workers import (
    Cluster,
    LearnerLost,
    Role,
    Worker,
    results,
)
from pepo_workers.engines.protocol import Engine
from pepo_workers.engines.runner import EngineRunner
from pepo_workers.learner.learner import Learner
from pepo_workers.planning.placement import Placement
from pepo_workers.specs import EngineSpec, LearnerSpec


class WorkerPools:
    def __init__(self, engines: EnginePool, learners: LearnerPool, sync: WeightSync, shared: bool) -> None:
        self.engines, self.learners, self.shared = engines, learners, shared
        self.weight_sync, self._engines_asleep = sync, False

    def learners_turn(self) -> None:
        if self.shared and not self._engines_asleep:
            self.engines.run(Engine.sleep)
            results(self.learners.call(Learner.wake))
            self._engines_asleep = True

    def engines_turn(self) -> None:
        if self._engines_asleep:
            results(self.learners.call(Learner.sleep))
            self.engines.run(Engine.wake)
            self._engines_asleep = False

    def retire_engines(self, failure: Exception) -> bool:
        if isinstance(failure, LearnerLost) or not self.learners.sound:
            return False
        self.engines.abandon()
        try:
            self.learners_turn()
        except RunError:  # the failure was the engines'
            for engine in self.engines.workers:
                engine.kill()
            results(self.learners.call(Learner.wake))
        self.shared = self._engines_asleep = False
        return True

    def sync(self, version: int) -> None:
        self.engines_turn()
        self.weight_sync.publish(version)

    def usage(self) -> Usage:
        meters, peaks = (
            self.engines.run(EngineRunner.read_meter),
            results(self.learners.call(Learner.peak_memory)),
        )
        passes = sum(meter.response_passes for meter in meters)
        return Usage(
            engine_seconds=fmean([meter.busy_seconds for meter in meters] or [0]),
            recomputed_tokens=sum(meter.recomputed_tokens for meter in meters),
            kv_peak=max((meter.kv_peak for meter in meters), default=0),
            tokens_per_pass=sum(meter.tokens for meter in meters) / passes if passes else None,
            peak_memory=max(peaks),
        )


@contextmanager
def open_pools(config: Config, placement: Placement, spec: EngineSpec, logs: Path) -> Iterator[WorkerPools]:
    with _open_cluster(config, placement) as cluster:
        learners: list[Worker[Learner]] = [
            cluster.worker(role) for role in _roles("learner", placement.learners, logs)
        ]
        store = cluster.store()
        shared = len(learners), store, needs_reference(config), str(Path.cwd())
        starting = [
            learner.start(LearnerSpec(config, spec.path, placement.device, rank, *shared))
            for rank, learner in enumerate(learners)
        ]
        # vLLM sizes its cache by watching the GPU's memory, so nothing else may be allocating there.
        if placement.shared and placement.device == "cuda":
            results(starting)
            _time_reduction(learners, config)
            results([learner.call(Learner.sleep) for learner in learners])
        roles = _roles("engine", placement.engines, logs)
        with closing(EnginePool(cluster.worker, roles, spec, config.cluster.max_restarts)) as engines:
            results(starting)
            if not placement.shared and placement.device == "cuda":
                _time_reduction(learners, config)
            engines.wait_until_started()
            learner_pool = LearnerPool(learners)
            _check_loss(config.loss.function, learner_pool)
            sync = WeightSync(
                cluster, placement, spec, engines, learner_pool, config.cluster.max_restarts > 0
            )
            yield WorkerPools(engines, learner_pool, sync, placement.shared)


@contextmanager
def open_engines(config: Config, placement: Placement, spec: EngineSpec, logs: Path) -> Iterator[EnginePool]:
    with open_engine_pools(config, placement, [spec], logs) as (engines,):
        yield engines


@contextmanager
def open_engine_pools(
    config: Config, placement: Placement, specs: Sequence[EngineSpec], logs: Path
) -> Iterator[list[EnginePool]]:
    """One pool per model, all on the same devices."""
    with _open_cluster(config, placement) as cluster, ExitStack() as stack:
        pools = []
        for number, spec in enumerate(specs):
            roles = _roles("engine", placement.engines, logs / f"model-{number}" if number else logs)
            pool = EnginePool(cluster.worker, roles, spec, config.cluster.max_restarts)
            stack.enter_context(closing(pool)).wait_until_started()
            pools.append(pool)
        yield pools


def _open_cluster(config: Config, placement: Placement) -> AbstractContextManager[Cluster]:
    if config.cluster.mode == "ray" and config.cluster.address:
        return joined_ray(config, placement)
    if placement.device == "cuda":
        check_compilers(config.rollout.engine, [missing_for_triton()])
    return local_ray(config, placement) if config.cluster.mode == "ray" else inline_cluster(placement)


def _check_loss(spec: str | None, learners: LearnerPool) -> None:
    """Each learner imports it for itself, and again after a restart."""
    if spec and set(results(learners.call(Learner.loss_digest))) != {source_digest(spec)}:
        raise RunError(
            f"the loss {spec} was edited while in use, or differs between nodes; restore its file and those "
            "that it imports, or start again with the new ones"
        )


def _time_reduction(learners: Sequence[Worker[Learner]], config: Config) -> None:
    if len(learners) > 1:
        bandwidth = min(results([learner.call(Learner.reduction_bandwidth) for learner in learners]))
        report_reduction(bandwidth, learners[0].call(Learner.layout).result(), config.learner)


def _roles(kind: str, count: int, logs: Path) -> list[Role]:
    logs.mkdir(parents=True, exist_ok=True)
    return [Role(kind, index, logs.resolve()) for index in range(count)]
