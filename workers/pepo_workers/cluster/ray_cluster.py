"""Workers as Ray actors, on a private instance or on a cluster that is already there."""

import math
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pepo_rl.config.schema import Config
from pepo_rl.errors import RunError, UserError
from pepo_workers.cluster.environment import (
    CPU_WORKER,
    chosen_threads,
    compile_caches,
    node_environment,
    redirect_output,
)
from pepo_workers.cluster.workers import Role, Worker, WorkerHost
from pepo_workers.planning.placement import Placement

SEES_EVERY_GPU = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


class _Seat(NamedTuple):
    """Ray gives no actor a part of several GPUs, so the job reserves bundles, and shares them out itself."""

    strategy: Any  # which names the bundle
    size: int
    gpus: slice

    def visible_devices(self) -> str:
        import ray

        ask = ray.remote(num_cpus=0, num_gpus=self.size, max_calls=1)(_visible_devices)
        return ",".join(sorted(ray.get(ask.options(scheduling_strategy=self.strategy).remote()))[self.gpus])


def _visible_devices() -> list[str]:
    import ray

    return list(map(str, ray.get_gpu_ids()))


class _Actor(WorkerHost):
    def __init__(self, role: Role, seat: _Seat | None) -> None:
        super().__init__(role)
        self._seat = seat

    def run(self, method: str, *args: Any) -> Any:
        if method == "start":
            self._prepare_process(args[0].path)
        return super().run(method, *args)

    def _prepare_process(self, model: str) -> None:
        import ray

        address, self.node_id = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        for key, path in (("run.dir", self._role.logs.parent), ("model.path", Path(model))):
            if not path.is_dir():
                raise UserError(f"{key}: the node {address} cannot see {path}; all nodes must share it")
        redirect_output(self._role.log_file)
        sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
        print(f"{self._role}: process {os.getpid()} on {address}")
        os.environ.update(node_environment(address))
        if self._seat:  # nothing has touched CUDA yet
            os.environ["CUDA_VISIBLE_DEVICES"] = self._seat.visible_devices()
            os.environ.update(compile_caches())


class RayWorker(Worker[Any]):
    def __init__(self, role: Role, actor: Any, cluster: "RayCluster") -> None:
        self.role, self._actor, self._cluster = role, actor, cluster
        self._placed = actor.__ray_ready__.remote().future()
        self._calls: dict[Future[Any], tuple[str, int]] = {}  # each open call's method, and when it began

    def send(self, method: str, *args: Any) -> Future[Any]:
        outcome: Future[Any] = Future()
        with self._cluster.lock:
            if self._cluster.closed.is_set():
                outcome.set_exception(RunError(f"{self.role} is closed"))
                return outcome
            self._calls[outcome] = (method, self._cluster.seconds)
            reply = self._actor.run.remote(method, *args).future()
        reply.add_done_callback(lambda _: self._deliver(outcome, reply))
        return outcome

    def kill(self) -> None:
        import ray

        with self._cluster.lock:
            if not self._cluster.closed.is_set():
                ray.kill(self._actor)

    def give_up_on_calls_before(self, second: int, minutes: float) -> None:
        calls = dict(self._calls)
        if late := [method for method, began in calls.values() if began < second]:
            cause = f"it did not answer `{late[0]}` within cluster.timeout_minutes={minutes:g}"
            error: RunError = self.role.lost(cause, gone=True)
            if not self._placed.done():
                error = self.role.lost(f"{cause}, as Ray has no free device for it", gone=True)
            elif late[0] == "start":
                error = self.role.failed(cause, starting=True)
            for outcome in calls:
                with suppress(InvalidStateError):
                    outcome.set_exception(error)
            self.kill()

    def _deliver(self, outcome: Future[Any], reply: Future[Any]) -> None:
        from ray.exceptions import RayActorError

        del self._calls[outcome]
        with suppress(InvalidStateError):  # it was given up on
            if (error := reply.exception()) is None:
                outcome.set_result(reply.result())
            elif isinstance(cause := getattr(error, "cause", None), UserError | RunError):
                outcome.set_exception(cause)
            elif isinstance(error, RayActorError) and not error.actor_init_failed:
                outcome.set_exception(self.role.killed())
            else:
                outcome.set_exception(self.role.failed(f"{type(error).__name__}: {error}", starting=False))


class RayCluster:
    in_process = False

    def __init__(
        self,
        config: Config,
        placement: Placement,
        variables: Mapping[str, str],
        store: Callable[[], str],
        nodes: Sequence[str] = (),
    ) -> None:
        """`nodes` are where CPU workers go."""
        import ray

        self.store, self.lock, self.closed, self.seconds = store, threading.Lock(), threading.Event(), 0
        self._placement, self._variables, self._nodes = placement, variables, nodes
        self._width = config.rollout.tensor_parallel
        self._workers: list[RayWorker] = []
        self._actor_class = ray.remote(_Actor)
        if placement.device == "cuda":  # reserved all at once, so that two jobs never each hold half
            counts = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
            self._node_gpus = math.gcd(*counts) or 1
            self._bundles = placement.bundles(self._width, self._node_gpus)
            self._devices = ray.util.placement_group([{"GPU": count} for count in self._bundles])
        minutes = config.cluster.timeout_minutes
        threading.Thread(target=self._watch, args=(minutes,), name="watchdog", daemon=True).start()

    def worker(self, role: Role) -> RayWorker:
        placement, is_engine = self._placement, role.kind == "engine"
        threads = placement.engine_threads if is_engine else placement.learner_threads
        variables = {
            **self._variables,
            **(CPU_WORKER if placement.device == "cpu" else {}),
            "DS_ACCELERATOR": placement.device,
            "HF_HUB_OFFLINE": "1",  # the driver has fetched all that is needed
            "OMP_NUM_THREADS": chosen_threads() or str(threads),
        }
        seat = self._seat(role) if placement.device == "cuda" else None
        options = {
            "num_cpus": 0,  # workers are sized by threads
            "max_concurrency": 2 if is_engine else 1,  # one of an engine's calls is always a waiting poll
            "runtime_env": {"env_vars": variables},
            **({"scheduling_strategy": seat.strategy} if seat else self._node(role)),
        }
        with self.lock:
            if self.closed.is_set():
                raise RunError("the cluster is closed")
            actor = self._actor_class.options(**options).remote(role, seat)
            self._workers.append(RayWorker(role, actor, self))
            return self._workers[-1]

    def close(self) -> None:
        with self.lock:
            self.closed.set()

    def _seat(self, role: Role) -> _Seat:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        bundle, gpus = self._placement.seat(role.kind, role.index, self._width, self._node_gpus)
        return _Seat(PlacementGroupSchedulingStrategy(self._devices, bundle), self._bundles[bundle], gpus)

    def _node(self, role: Role) -> dict[str, Any]:
        from ray.util import scheduling_strategies as strategies

        placement, is_engine = self._placement, role.kind == "engine"
        if not (nodes := self._nodes):
            return {}
        if len(nodes) > 1 and placement.learners and not placement.shared:
            half = (len(nodes) + 1) // 2
            nodes = nodes[:half] if is_engine else nodes[half:]
        strategy = strategies.NodeAffinitySchedulingStrategy(nodes[role.index % len(nodes)], soft=True)
        return {
            "num_cpus": 0.01,
            "scheduling_strategy": strategy,
        }  # an actor with no resources could land on any node

    def _watch(self, minutes: float) -> None:
        while not self.closed.wait(1):  # ticks, not the clock, which runs on while a job is suspended
            self.seconds += 1
            for worker in list(self._workers):
                worker.give_up_on_calls_before(self.seconds - round(60 * minutes), minutes)
