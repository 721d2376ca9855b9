"""Real workers and whole runs on GPUs. `pytest -m gpu` adds the kernels, the engines and the learner.

`make test-pretend` runs those that need no vLLM on the pretend device.
"""

import importlib.util
import os
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from benchmarks.sabotage import Fault
from pepo_rl.config.schema import Config, LearnerConfig, ModelConfig
from pepo_rl.records import Request, Sampling
from pepo_workers.cluster.learner_pool import LearnerPool
from pepo_workers.cluster.workers import results
from pepo_workers.specs import EngineSpec, LearnerSpec, Link
from pepo_workers.sync.channel import Channel, checksum, verify
from tests.bf16_reference import BF16_ERROR, assert_bf16_matches_plain_torch
from tests.devices import DEVICE, GPUS, PRETEND, needs_gpus
from tests.families import FAMILIES, save_family
from tests.folders import run_json
from tests.jobs import started
from tests.processes import ProcessWorker, visible_gpus
from tests.reference import (
    assert_matches_plain_torch,
    load,
    sampling_error,
    saved_rows,
    saved_tensors,
    teacher_error,
)
from tests.tiny import END, EOS
from tests.workers.test_learner import make_groups, update

# On a GPU, vLLM compiles at each start.
pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.timeout(300 if PRETEND else 1800)]
PROMPT = np.random.default_rng(0).integers(0, 256, 150, dtype=np.int32)
BF16 = "model.dtype=bf16 learner.zero_stage=2 checkpoint.keep=3"
INLINE, VLLM = "cluster.mode=inline", "rollout.engine=vllm"


def case(gpus, *values, long=False):
    words = " ".join(map(str, values))
    marks = needs_gpus(gpus) + [pytest.mark.vllm] * ("vllm" in words) + [pytest.mark.long] * long
    return pytest.param(gpus, *values, id=f"{gpus} {words}", marks=marks)


def test_the_gpu_suite_does_not_pass_by_skipping_everything(request):
    if not GPUS and request.config.option.markexpr != "gpu":
        pytest.skip("needs a GPU")
    assert GPUS, "torch finds no GPU"


@pytest.mark.skipif(not GPUS, reason="needs a GPU")
def test_an_nccl_group_of_one(tmp_path, monkeypatch):
    """All of NCCL that a single GPU allows."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    weight = torch.randn(1000, 1000).bfloat16()
    link = Link(str(tmp_path / "store"), 1, "nccl", "bf16", ((("weight", (1000, 1000)),),), keeps=True)
    channel = Channel(link, 0, torch.device("cuda", 0))
    [kept] = channel.send([[weight.cuda()]])
    torch.cuda.synchronize()
    assert torch.equal(kept, weight.flatten()) and channel.checksums() == [int(checksum(weight))]


class Pair:
    """A bf16 learner and engine in processes of their own, with no Ray."""

    def __init__(self, learner, engine, workshop, folder, kind, backend, deterministic):
        self.learner, self.engine, self.folder, self.backend = learner, engine, folder, backend
        self.model, path = load(workshop / "model").bfloat16().float(), str(workshop / "model")
        config = Config(model=ModelConfig(dtype="bf16"), learner=LearnerConfig(lr=1e-2, warmup_updates=0))
        learner.start(LearnerSpec(config, path, DEVICE, 0, 1, str(folder / "ranks")))
        sleeps = backend != "nccl"
        engine.start(
            EngineSpec(
                kind, path, "bf16", DEVICE, (EOS, END), 200, 1.0, 4096, 1, 0.3, 0.05, sleeps, deterministic
            )
        )
        self.pool, self.groups = LearnerPool([learner]), make_groups(self.model)

    def connect(self, name):
        buckets, keeps = self.learner.layout(), self.backend in ("gloo", "nccl")
        self.link = Link(str(self.folder / name), 2, self.backend, "bf16", buckets, keeps)
        senders = self.link.pair(1) if self.backend == "ipc" else self.link
        faults = results([self.engine.call("connect", self.link, 1), self.learner.call("connect", senders)])
        assert faults == [None, None]

    def sync(self, version, how="send"):
        received, sent = results([self.engine.call("receive", version), self.learner.call(how)])
        verify(self.link, sent, [received])

    def adopt_the_learners_weights(self):
        self.learner.export(self.folder)
        self.model.load_state_dict(load_file(self.folder / "model.safetensors"), strict=False)

    def error(self):
        """Of fresh samples, against plain transformers in fp32 on a CPU."""
        self.engine.submit([Request(0, PROMPT, tuple(range(8)), Sampling(20, 0.8, 0.9))])
        while not (finished := self.engine.poll()):
            pass
        rows = [vars(completion) | {"prompt_ids": PROMPT} for completion in finished[0][1]]
        return sampling_error(self.model, rows, 0.8).max()


@pytest.fixture(scope="module")
def pair(workshop, tmp_path_factory):
    """Processes are used again, as they are slow to start. vLLM's cannot be."""
    logs, kept = tmp_path_factory.mktemp("pair"), {}

    def worker(kind, gpu):
        if (kind, gpu) not in kept:
            kept[kind, gpu] = ProcessWorker(kind, gpu, logs)
        return kept[kind, gpu]

    def end():
        while kept:
            kept.popitem()[1].end()

    @contextmanager
    def start(gpus, folder, kind, *settings):
        workers = worker("learner", 0), worker("engine", gpus - 1)
        with ExitStack() as stack:
            stack.callback(end)
            yield Pair(*workers, workshop, folder, kind, *settings)
            if kind == "transformers":
                results([each.call("close") for each in workers])
                stack.pop_all()

    yield start
    end()


@pytest.mark.parametrize(
    ("gpus", "kind", "backend", "deterministic"),
    [
        *(
            case(gpus, kind, backend, False)
            for kind in ("transformers", "vllm")
            for gpus, backend in ((1, "ipc"), (1, "memory"), (1, "gloo"), (2, "nccl"))
        ),
        case(2, "vllm", "nccl", True),  # batch invariance changes NCCL's settings at one end only
    ],
)
def test_a_sync_and_its_repeat_over_a_new_link(pair, tmp_path, gpus, kind, backend, deterministic):
    with pair(gpus, tmp_path, kind, backend, deterministic) as both:
        both.connect("first")
        assert both.error() < BF16_ERROR
        update(both.pool, both.groups)
        both.adopt_the_learners_weights()
        assert both.error() > 3 * BF16_ERROR
        both.sync(1)
        assert both.error() < BF16_ERROR
        if both.link.keeps:  # pools that take turns never replace an engine after an update
            update(both.pool, both.groups)
        both.connect("second")  # as for a replaced engine, which gets the last sync and not that update
        both.sync(1, "resend" if both.link.keeps else "send")
        assert both.error() < BF16_ERROR


def _free(_):
    return torch.cuda.mem_get_info()[0]


def _allocated(_):
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize(("gpus", "kind"), [case(1, "transformers"), case(1, "vllm")])
def test_each_turn_frees_the_others_memory(pair, tmp_path, gpus, kind):
    with pair(gpus, tmp_path, kind, "ipc", False) as both:
        both.connect("link")
        for version in (1, 2):
            free = both.engine.call(_free).result()
            both.engine.sleep()
            assert both.engine.call(_free).result() - free > 2**29  # the cache
            both.learner.wake()
            update(both.pool, both.groups)
            awake = both.learner.call(_allocated).result()
            both.learner.sleep()
            assert awake - both.learner.call(_allocated).result() >= 12 * both.model.num_parameters()
            both.engine.wake()
            both.sync(version)
            both.adopt_the_learners_weights()
            assert both.error() < BF16_ERROR


@pytest.fixture
def run(tiny_run, tmp_path, monkeypatch, gpus):
    """`pepo train` in a process of its own, which sees only that many GPUs."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(visible_gpus()[:gpus]))

    def run(words, name="run", faults=None):
        if INLINE not in words and not importlib.util.find_spec("ray"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("Ray is not installed")
        with started(tiny_run, tmp_path / name, *words.split(), faults=faults) as job:
            assert job.watch() == 0, job.output
        assert run_json(job.folder)["placement"]["device"] == DEVICE
        logs = [log.read_text(errors="replace") for log in job.folder.logs.glob("*.log")]
        assert not any("failed its self-check" in text for text in (job.output, *logs))
        assert "weights cannot pass by" not in job.output
        assert faults is None or job.output.count("Replacing it") == len(faults)
        return job.folder

    return run


@pytest.mark.parametrize(
    ("gpus", "words"),
    [
        case(1, INLINE, long=True),
        case(1, f"{INLINE} learner.offload_optimizer=true", long=True),
        case(2, "cluster.share_devices=true learner.zero_stage=3", long=True),
        case(2, "cluster.share_devices=false", long=True),
        case(1, f"{INLINE} {VLLM}"),
        case(1, VLLM),
        case(1, f"{VLLM} rollout.draft_tokens=2"),
        *(
            case(gpus, f"{VLLM} cluster.share_devices={shared} {words}")
            for shared in ("true", "false")
            for gpus, words in (
                (2, ""),
                (4, "rollout.tensor_parallel=2 learner.zero_stage=3"),
                (8, "rollout.tensor_parallel=2 learner.zero_stage=3"),
            )
        ),
    ],
)
def test_a_resumed_fp32_run_matches_plain_torch(run, words):
    run(f"{words} run.steps=2")
    folder = run(f"{words} run.steps=3")
    replay = assert_matches_plain_torch(folder)
    for step in (1, 3):
        assert sampling_error(replay.at(step - 1), saved_rows(folder, step), 0.9).max() < 1e-3


@pytest.mark.parametrize(
    ("gpus", "words"),
    [
        case(1, ""),
        case(1, "learner.lora_rank=4 learner.lr=3e-2"),
        case(1, "learner.offload_optimizer=true", long=True),
        case(1, "learner.zero_stage=3 learner.activation_checkpointing=true loss.kl=0.1"),
        case(1, "qwen3_moe", long=True),
    ],
)
def test_a_resumed_bf16_run_on_one_gpu_matches_plain_torch(train, tmp_path, gpus, words):
    """The engine and the learner are colocated, so each sleeps and wakes at every step."""
    if words in FAMILIES:  # every token meets every expert, as rounding would change the router's choice
        words = f"model.path={save_family(tmp_path / words, words, num_experts=4, num_experts_per_tok=4)}"
    train(*BF16.split(), *words.split(), "run.steps=2")
    assert_bf16_matches_plain_torch(train(*BF16.split(), *words.split(), "run.steps=3"))


@pytest.mark.parametrize(("gpus", "method"), [case(1, "sft"), case(1, "distill")])
def test_examples_and_a_teacher_on_one_gpu(train, workshop, teacher, gpus, method):
    own = f"data.train={workshop / 'chats.jsonl'}" if method == "sft" else f"teacher.path={teacher}"
    run = train(
        f"method={method}", own, "learner.zero_stage=2", "data.eval=auto", "eval.every=1", "run.steps=2"
    )
    assert_matches_plain_torch(run)
    assert method == "sft" or teacher_error(run, load(teacher)) < 1e-3


@pytest.mark.parametrize(
    ("gpus", "words"),
    [
        case(2, "cluster.share_devices=true", long=True),
        case(
            2,
            "cluster.share_devices=true learner.zero_stage=3 learner.lora_rank=4 learner.lr=3e-2",
            long=True,
        ),
        case(2, "cluster.share_devices=true learner.workers=1", long=True),  # through host RAM
        case(2, "cluster.share_devices=false", long=True),
    ],
)
def test_a_bf16_run_on_two_gpus_matches_plain_torch(run, words):
    assert_bf16_matches_plain_torch(run(f"{BF16} {words} run.steps=3"))


@pytest.mark.parametrize(("gpus", "words"), [case(1, INLINE, long=True), case(1, VLLM), case(2, VLLM)])
def test_engines_sample_from_the_merged_lora_weights_that_are_exported(run, words):
    words += " learner.lora_rank=4 learner.lr=3e-2"
    exported = load(run(f"{words} run.steps=1").model)
    folder = run(f"{words} run.steps=2")
    assert sampling_error(exported, saved_rows(folder, 2), 0.9).max() < 1e-3
    assert sampling_error(exported, saved_rows(folder, 1), 0.9).max() > 0.01


@pytest.mark.parametrize(
    ("gpus", "words"), [case(1, INLINE, long=True), case(1, VLLM), case(2, VLLM), case(4, VLLM)]
)
def test_a_deterministic_bf16_run_repeats_despite_a_resume_and_a_lost_engine(run, words):
    words += " run.deterministic=true model.dtype=bf16"
    unbroken = run(f"{words} run.steps=3", "unbroken")
    run(f"{words} run.steps=1")
    broken = run(
        f"{words} run.steps=3", faults=None if INLINE in words else [Fault("engine", "generation", 3)]
    )
    assert all(line["grad_norm"] for line in unbroken.metrics())
    ends = (saved_tensors(folder.checkpoints / "step-000003", "weights") for folder in (broken, unbroken))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


@pytest.mark.parametrize(("gpus", "words"), [case(1, f"{VLLM} rollout.vllm_args.kv_cache_dtype=fp8")])
def test_an_fp8_cache_survives_sleep_and_syncs(run, words):
    folder = run(f"{words} model.dtype=bf16 run.steps=3 run.max_logprob_mismatch=0.3")
    first, *later = (line["logprob_mismatch"] for line in folder.metrics())
    assert max(later) < 2 * first
