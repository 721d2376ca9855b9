"""A private Ray instance for one job: on loopback, behind a token, contacting and leaving nothing."""

import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager

from pepo_rl.config.schema import Config
from pepo_workers.cluster.environment import worker_environment
from pepo_workers.cluster.ray_cluster import RayCluster
from pepo_workers.cluster.ray_session import own_head, ray_environment
from pepo_workers.cluster.reaper import reaped_scratch
from pepo_workers.planning.hardware import count_gpus
from pepo_workers.planning.placement import Placement


@contextmanager
def local_ray(config: Config, placement: Placement) -> Iterator[RayCluster]:
    gpus = count_gpus() if placement.device == "cuda" else 0
    # With no CPUs, Ray keeps no idle workers.
    with reaped_scratch() as scratch, own_head(scratch, ray_environment(scratch), cpus=0, gpus=gpus):
        variables = worker_environment(placement.device, scratch)
        cluster = RayCluster(config, placement, variables, lambda: str(scratch / uuid.uuid4().hex))
        with closing(cluster):
            yield cluster
