import numpy as np
import pytest

from pepo_rl.records import Request, Sampling
from pepo_workers.cluster.engine_pool import EnginePool
from pepo_workers.cluster.inline import inline_cluster
from pepo_workers.cluster.workers import Role
from pepo_workers.engines.runner import EngineRunner
from pepo_workers.planning.placement import Placement
from pepo_workers.specs import EngineSpec
from tests.reference import load


@pytest.fixture
def engines_of(workshop, tmp_path):
    """Generates groups of 3 with these lengths on two engines, and says which engine made each response."""

    def generate(lengths, slots):
        path = str(workshop / "model")
        spec = EngineSpec("transformers", path, "fp32", "cpu", (), 400, 1.0, slots, 1, 0.5, 0.1, False)
        with inline_cluster(Placement("cpu", 2, 0, False, 1, 1)) as cluster:
            pool = EnginePool(
                cluster.worker, [Role("engine", index, tmp_path) for index in range(2)], spec, 0
            )
            pool.wait_until_started()
            for index, worker in enumerate(pool.workers):  # a version of its own marks each engine's work
                worker.send(
                    "load", [(n, p.detach()) for n, p in load(path).named_parameters()], index
                ).result()
            prompt = np.arange(5, dtype=np.int32)
            futures = pool.submit(
                [Request(k, prompt, (1, 2, 3), Sampling(n, 1.0)) for k, n in enumerate(lengths)]
            )
            groups = [future.result(60) for future in futures]
            assert [[len(c.response_ids) for c in group] for group in groups] == [3 * [n] for n in lengths]
            meters = pool.run(EngineRunner.read_meter)
            assert sum(meter.tokens for meter in meters) == 3 * sum(lengths)  # none was made twice
        return [[completion.policy_version for completion in group] for group in groups]

    return generate


def test_engines_share_groups_evenly_and_keep_each_whole(engines_of):
    assert engines_of(6 * [4], slots=8) == [[0, 0, 0], [1, 1, 1]] * 3
