"""The estimate of a learner's GPU memory, against the pretend device's count of live bytes.

The models are about a 64th of a real one, and so are the buffers of a fixed size.
"""

import itertools

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from pepo_launch.settings.compose import load_config
from pepo_rl.model.packing import pack
from pepo_rl.records import Family, MicroBatch
from pepo_workers.cluster.learner_pool import LearnerPool
from pepo_workers.cluster.workers import results
from pepo_workers.planning import footprint
from pepo_workers.specs import LearnerSpec, state_leaves_device
from tests.devices import ONLY_PRETEND
from tests.pretend_cuda.patching import around
from tests.processes import ProcessWorker
from tests.tiny import save_tiny

pytestmark = ONLY_PRETEND
SCALE = 64
SIZES = {"vocab_size": 4096, "hidden_size": 256, "num_hidden_layers": 6, "head_dim": 32}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}
MODELS = {
    "dense": ("qwen3", SIZES | HEADS | {"intermediate_size": 768}),
    "llama": ("llama", SIZES | HEADS | {"intermediate_size": 1024, "tied": False}),
    "larger": ("llama", SIZES | HEADS | {"hidden_size": 512, "intermediate_size": 2048}),
    "experts": (
        "qwen3_moe",
        SIZES | HEADS | {"num_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 64},
    ),
}
BASE = "recipe=paper model.dtype=bf16 rollout.prompts_per_step=1 learner.updates_per_step=1 learner.workers=1"
SHORT = "data.max_prompt_tokens=8 rollout.max_new_tokens=8"  # the parameters' state fills the device
LONG = "data.max_prompt_tokens=32 rollout.max_new_tokens=128"  # the activations do
LONG_PROMPTS = "data.max_prompt_tokens=384 rollout.max_new_tokens=16"
_stores = itertools.count()


def _scale_buffers(_):
    from pepo_rl.model import head
    from pepo_workers.learner import zero

    head.BUDGET_BYTES //= SCALE
    head.BLOCK_BYTES //= SCALE
    zero.REDUCE_BUCKET //= SCALE

    @around(zero, "_settings")
    def shard_smaller_tensors(settings, *args):
        chosen = settings(*args)
        chosen["zero_optimization"]["stage3_param_persistence_threshold"] = 100_000 // SCALE
        return chosen


def _count_afresh(_):
    from tests.pretend_cuda.memory import on_device, pinned

    on_device.count_afresh()
    pinned.count_afresh()


def _reset_peak(_):
    torch.cuda.reset_peak_memory_stats()


def _counts(_):
    from tests.pretend_cuda.memory import on_device, pinned

    return on_device.bytes.peak, on_device.bytes.live, pinned.bytes.live


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    workers = [ProcessWorker("learner", rank, tmp_path_factory.mktemp("learners")) for rank in range(2)]
    results([worker.call(_scale_buffers) for worker in workers])
    yield workers
    for worker in workers:
        worker.end()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: save_tiny(folder / name, kind, **sizes) for name, (kind, sizes) in MODELS.items()}


def one_group(prompt, response, responses):
    [[row]] = pack([Family(np.arange(prompt), (np.arange(response),) * responses)], 10**6, 1)
    ones = np.ones(len(row.targets), np.float32)
    return MicroBatch(row, ones > 0, ones, ones, -8 * ones, None, ones < 0)


def measure(workers, config, path, folder):
    """Rank 0's bytes: the peak, what stays while it sleeps, and what it has pinned by then."""
    ranks, store = config.learner.workers, next(_stores)
    # ZeRO 3 numbers modules per process, so a spare process starts a pool of its own to keep count.
    specs = [
        LearnerSpec(config, path, "cuda", i % ranks, ranks, f"{folder}/{store}-{i // ranks}") for i in (0, 1)
    ]
    workers[0].call(_count_afresh).result()
    results([worker.call("start", spec) for worker, spec in zip(workers, specs, strict=True)])
    try:
        pool, small = LearnerPool(workers[:ranks]), one_group(2, 4, 1)
        full = one_group(
            config.data.max_prompt_tokens, config.rollout.max_new_tokens, config.rollout.group_size
        )
        workers[0].call(_reset_peak).result()  # the matrix peak has been measured at full size
        pool.accumulate([[small] * ranks])
        pool.apply(1)  # the peak needs AdamW's state, and an earlier gradient
        for batch in (small, full):
            if config.teacher.path:
                pool.score([[batch.row] * ranks], 1.0, "teacher")
            pool.accumulate([[batch] * ranks])
        pool.apply(1)
        results(pool.call("sleep"))
        return workers[0].call(_counts).result()
    finally:
        results([worker.call("close") for worker in workers])


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("dense", LONG),
        ("dense", LONG_PROMPTS),
        ("dense", f"{LONG} learner.activation_checkpointing=true"),
        ("dense", f"{LONG} learner.lora_rank=8"),
        ("dense", f"{SHORT} loss.kl=0.1"),
        ("dense", f"{SHORT} learner.offload_optimizer=true"),
        ("dense", f"{SHORT} learner.workers=2 learner.zero_stage=3"),
        ("experts", LONG),
        ("dense", f"{LONG} teacher.path=LARGER learner.activation_checkpointing=true"),
        ("dense", f"{SHORT} teacher.path=LARGER learner.workers=2 learner.zero_stage=3"),
        ("llama", LONG),
        ("dense", f"{LONG} loss.kl=0.1"),
        ("dense", f"{LONG} learner.lora_rank=8 learner.activation_checkpointing=true"),
        ("experts", SHORT),
        ("experts", f"{LONG} learner.activation_checkpointing=true"),
        ("experts", f"{LONG} learner.lora_rank=8"),
        *(
            ("dense", f"{SHORT} model.dtype={dtype} learner.workers=2 learner.zero_stage={stage} {offload}")
            for dtype in ("bf16", "fp32")
            for stage in (1, 2, 3)
            for offload in ("learner.offload_optimizer=false", "learner.offload_optimizer=true")
        ),
    ],
)
def test_the_estimate_is_within_a_tenth_of_the_count(workers, models, tmp_path, monkeypatch, model, words):
    words = words.replace("LARGER", models["larger"])
    for name in ("BUDGET_BYTES", "BLOCK_BYTES", "REDUCE_BUCKET"):
        monkeypatch.setattr(footprint, name, getattr(footprint, name) // SCALE)
    config = load_config(list({word.partition("=")[0]: word for word in f"{BASE} {words}".split()}.values()))
    estimate = footprint.Footprint(config, AutoConfig.from_pretrained(models[model])).learner()
    peak, asleep, pinned = measure(workers, config, models[model], tmp_path)
    assert estimate.peak == pytest.approx(peak, rel=0.1)
    assert estimate.asleep == pytest.approx(asleep, rel=0.1, abs=0.05 * peak)
    if state_leaves_device(config.learner):
        assert estimate.optimizer == pytest.approx(pinned, rel=0.01)
