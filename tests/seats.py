"""`python -m tests.seats MODEL FOLDER key=value…` prints the node and the GPUs that Ray gives each worker.

The GPUs need not exist: with no cluster.address it claims those numbered 4 to 7, and no worker uses one.
"""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

from pepo_launch.jobs.inputs import model_shape
from pepo_launch.settings.compose import load_config
from pepo_workers.cluster import local_ray, pools
from pepo_workers.cluster.joined_ray import survey
from pepo_workers.cluster.workers import Role
from pepo_workers.planning.hardware import Hardware
from pepo_workers.planning.planner import place


def main(model, folder, *words):
    def look(actor):
        import ray

        actor._prepare_process(model)
        return ray.util.get_node_ip_address()

    config = load_config(["rollout.engine=vllm", *words])
    if not config.cluster.address:
        os.environ["CUDA_VISIBLE_DEVICES"] = "4,5,6,7"
    hardware = survey(config.cluster.address) if config.cluster.address else Hardware(4, 4)
    config, placement = place(config, hardware, model_shape(model))
    with patch.object(local_ray, "count_gpus", lambda: 4), pools._open_cluster(config, placement) as cluster:
        import ray

        seats = {}
        for kind, count in (("engine", placement.engines), ("learner", placement.learners)):
            actors = [cluster.worker(Role(kind, index, Path(folder)))._actor for index in range(count)]
            nodes = ray.get([actor.__ray_call__.remote(look) for actor in actors])
            # In a later call, as Ray must not have set it back.
            gpus = ray.get(
                [a.__ray_call__.remote(lambda _: os.environ["CUDA_VISIBLE_DEVICES"]) for a in actors]
            )
            seats[kind] = list(zip(nodes, gpus, strict=True))
    print(json.dumps(seats))


if __name__ == "__main__":
    main(*sys.argv[1:])
