import numpy as np

from pepo_rl.records import Request, Sampling
from pepo_workers.cluster.engine_pool import EnginePool
from pepo_workers.cluster.inline import inline_cluster
from pepo_workers.cluster.workers import Role
from pepo_workers.placement import Placement
from pepo_workers.specs import EngineSpec
from tests.reference import load


def test_engines_share_groups_evenly_and_keep_each_whole(workshop, tmp_path):
    spec = EngineSpec(
        "transformers", str(workshop / "model"), "fp32", "cpu", (), 20, 1.0, 8, 1, 0.5, 0.01, False
    )
    with inline_cluster(Placement("cpu", 2, 0, False, 1, 1)) as cluster:
        pool = EnginePool(cluster.worker, [Role("engine", index, tmp_path) for index in range(2)], spec, 0)
        pool.wait_until_started()
        for index, worker in enumerate(pool.workers):  # a version of its own marks each engine's work
            worker.call(
                "load", [(n, p.detach()) for n, p in load(spec.path).named_parameters()], index
            ).result()
        requests = [
            Request(key, np.arange(5, dtype=np.int32), (1, 2, 3), Sampling(4, 1.0)) for key in range(6)
        ]
        futures = pool.submit(requests)
        engines = [[completion.policy_version for completion in future.result()] for future in futures]
    assert engines == [[0, 0, 0], [1, 1, 1]] * 3
