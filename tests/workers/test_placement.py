import importlib.util

import pytest

from pepo_launch.compose import load_config
from pepo_rl.errors import UserError
from pepo_workers.placement import Placement, place, resolve


@pytest.mark.parametrize(
    ("words", "gpus", "expected"),
    [
        ("", 0, ("cpu", 1, 1, True, 8, 8)),
        ("run.max_staleness=1 rollout.workers=2", 0, ("cpu", 2, 1, False, 2, 4)),
        ("", 1, ("cuda", 1, 1, True, 8, 8)),
        ("", 2, ("cuda", 1, 1, False, 4, 4)),
        ("", 3, ("cuda", 2, 1, False, 2, 4)),
        ("learner.workers=1", 4, ("cuda", 3, 1, False, 1, 4)),
        ("rollout.tensor_parallel=2", 6, ("cuda", 1, 4, False, 2, 1)),
        ("cluster.share_devices=true", 2, ("cuda", 2, 2, True, 4, 4)),
        ("cluster.mode=inline", 4, ("cuda", 1, 1, True, 8, 8)),
    ],
)
def test_placement_follows_the_devices(words, gpus, expected):
    assert place(load_config(words.split()), gpus, cores=8) == Placement(*expected)


def test_vllms_batch_invariant_kernels_are_kept_from_the_learners_process(monkeypatch):
    def engine(*words, gpus=1, trains=True):
        config = load_config(["run.deterministic=true", "cluster.mode=inline", *words])
        with monkeypatch.context() as patch:
            patch.setattr(importlib.util, "find_spec", lambda _: "installed")
            return resolve(config, place(config, gpus, cores=8, trains=trains)).rollout.engine

    with pytest.raises(UserError, match=r"needs cluster\.mode=ray"):
        engine()
    assert engine("rollout.engine=transformers") == "transformers"
    assert engine(gpus=0) == engine(trains=False) == "vllm"


def test_more_workers_than_gpus_are_refused():
    with pytest.raises(UserError, match="need 3 GPUs, but 2"):
        place(load_config(["rollout.workers=2"]), gpus=2, cores=8)
