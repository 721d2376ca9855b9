"""A private Ray instance for one job: on loopback, behind a token, contacting and leaving nothing."""

import logging
import secrets
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from pepo_rl.errors import RunError, UserError
from pepo_workers.cluster.environment import (
    CPU_WORKER,
    environment,
    redirect_output,
    scratch_folder,
    worker_environment,
)
from pepo_workers.cluster.workers import Role, Shell, WorkerDied
from pepo_workers.placement import Placement, count_gpus

_OBJECT_STORE_BYTES = 2 << 30  # only token arrays pass through it
_TOKEN = secrets.token_hex(32)  # Ray reads it once per process


def ray_environment(scratch: Path) -> dict[str, str]:
    """What must be in place before Ray is imported."""
    # Without this file in its HOME, Ray asks cloud metadata addresses where it is, even with usage stats off.
    home = scratch / "home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or 127.0.0.1 is rewritten to the routable address
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
        "RAY_enable_metrics_collection": "0",
    }


class _Actor(Shell):
    def __init__(self, role: Role) -> None:
        redirect_output(role.log_file)
        sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
        super().__init__(role)


class RayWorker:
    def __init__(self, role: Role, actor: Any) -> None:
        self._role, self._actor = role, actor

    def call(self, method: str, *args: Any) -> Future[Any]:
        outcome: Future[Any] = Future()

        def settle(reply: Future[Any]) -> None:
            if (error := reply.exception()) is None:
                outcome.set_result(reply.result())
            elif isinstance(cause := getattr(error, "cause", None), UserError | RunError):
                outcome.set_exception(cause)
            else:
                outcome.set_exception(WorkerDied(self._role.failure(str(error))))

        self._actor.run.remote(method, *args).future().add_done_callback(settle)
        return outcome


class RayCluster:
    in_process = False

    def __init__(self, placement: Placement, tensor_parallel: int, scratch: Path, home: str) -> None:
        import ray

        self.scratch = scratch
        self._placement, self._tensor_parallel, self._home = placement, tensor_parallel, home
        self._actor_class = ray.remote(_Actor)
        self._devices = None
        if placement.device == "cuda" and placement.shared:  # or Ray could put two learners on one GPU
            self._devices = ray.util.placement_group(
                [{"GPU": 1}] * max(placement.engines, placement.learners)
            )

    def worker(self, role: Role) -> RayWorker:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        placement, is_engine = self._placement, role.kind == "engine"
        variables = worker_environment(placement.device, self.scratch) | {
            "HOME": self._home,
            "HF_HUB_OFFLINE": "1",  # the driver has fetched all that is needed
            "OMP_NUM_THREADS": str(placement.engine_threads if is_engine else placement.learner_threads),
        }
        if placement.device == "cpu":
            variables |= CPU_WORKER
        options: dict[str, Any] = {"num_cpus": 0, "runtime_env": {"env_vars": variables}}
        if is_engine:
            options["max_concurrency"] = 2  # one call is always a waiting poll
        if self._devices is not None:
            strategy = PlacementGroupSchedulingStrategy(self._devices, role.index)
            options |= {"num_gpus": 0.5, "scheduling_strategy": strategy}
        elif placement.device == "cuda":
            options["num_gpus"] = self._tensor_parallel if is_engine else 1
        return RayWorker(role, self._actor_class.options(**options).remote(role))


@contextmanager
def local_ray(placement: Placement, tensor_parallel: int) -> Iterator[RayCluster]:
    home, others = str(Path.home()), set(psutil.Process().children())
    with scratch_folder() as scratch:
        variables = ray_environment(scratch)
        ray_home = {"HOME": variables.pop("HOME")}
        with environment(variables):
            import ray

            started: set[psutil.Process] = set()
            try:
                with environment(ray_home):
                    ray.init(
                        address="local",
                        num_cpus=0,  # workers are sized by threads, and Ray then keeps no idle ones
                        num_gpus=count_gpus() if placement.device == "cuda" else 0,
                        object_store_memory=_OBJECT_STORE_BYTES,
                        include_dashboard=False,
                        log_to_driver=False,
                        logging_level=logging.ERROR,
                        _temp_dir=str(scratch),
                    )
                started = set(psutil.Process().children()) - others
                yield RayCluster(placement, tensor_parallel, scratch, home)
            finally:
                # Ray's agents, and vLLM's workers, can outlive its shutdown.
                descendants = [
                    child for root in started if root.is_running() for child in root.children(True)
                ]
                ray.shutdown()
                for process in descendants:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
