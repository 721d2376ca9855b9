"""A private Ray instance for one job: on loopback, behind a token, contacting and leaving nothing."""

import secrets
import site
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from pepo_rl.config import Config
from pepo_rl.redaction import redacted
from pepo_workers.cluster.environment import environment, worker_environment
from pepo_workers.cluster.ray_cluster import DRIVER_ENVIRONMENT, RayCluster, connected
from pepo_workers.cluster.reaper import reaped_scratch
from pepo_workers.placement import Placement, count_gpus

OBJECT_STORE_BYTES = 2 << 30  # only token arrays pass through it
_TOKEN = secrets.token_hex(32)  # Ray reads it once per process


def ray_environment(scratch: Path) -> dict[str, str]:
    """What must be in place before Ray is imported."""
    # Without this file in its HOME, Ray asks cloud metadata addresses where it is, even with usage stats off.
    home = scratch / "home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return DRIVER_ENVIRONMENT | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with HOME
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or 127.0.0.1 is rewritten to the routable address
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
        "RAY_enable_metrics_collection": "0",
        "RAY_worker_niceness": "0",  # at its 15, any other job on the node starves the workers
        "SPT_NOENV": "1",  # or Ray's agents write their titles over the environment that the reaper reads
    }


@contextmanager
def own_head(scratch: Path, variables: Mapping[str, str], **options: Any) -> Iterator[None]:
    """Starts Ray under `ray_environment`'s variables. Unlike `ray start --head`, it posts no report."""
    with ExitStack() as stack:
        stack.enter_context(environment({name: value for name, value in variables.items() if name != "HOME"}))
        redacted("")  # learns the token, which is gone from the environment when an error is printed
        with environment({"HOME": variables["HOME"]}):  # only Ray's own processes get this one
            stack.enter_context(
                connected(
                    address="local",
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    _temp_dir=str(scratch),
                    **options,
                )
            )
        yield


@contextmanager
def local_ray(config: Config, placement: Placement, models: int) -> Iterator[RayCluster]:
    gpus = count_gpus() if placement.device == "cuda" else 0
    # With no CPUs, Ray keeps no idle workers.
    with reaped_scratch() as scratch, own_head(scratch, ray_environment(scratch), num_cpus=0, num_gpus=gpus):
        variables = worker_environment(placement.device, scratch)
        cluster = RayCluster(config, placement, models, variables, lambda: str(scratch / uuid.uuid4().hex))
        with closing(cluster):
            yield cluster
