"""Compares `pepo plan`'s memory estimates with the peaks of a real learner and engine on the CPU.

    python benchmarks/memory.py

Each case runs in a forked process. Its peak is the rise in resident memory from before the model was loaded.
"""

import ctypes
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from pepo_launch.settings.compose import load_config
from pepo_rl.config.schema import Config
from pepo_rl.model.packing import pack
from pepo_rl.records import Family, MicroBatch, Request, Sampling
from pepo_workers.cluster.environment import environment, redirect_output, worker_environment
from pepo_workers.engines.transformers.engine import TransformersEngine
from pepo_workers.learner.learner import Learner
from pepo_workers.planning.footprint import Footprint
from pepo_workers.specs import EngineSpec, LearnerSpec

MODEL = AutoConfig.for_model(
    "qwen3",
    vocab_size=16384,
    hidden_size=512,
    intermediate_size=1536,
    num_hidden_layers=8,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=64,
    tie_word_embeddings=True,
)
PROMPT, RESPONSE, GROUP = 64, 184, 8
SIZES = f"""model.dtype=fp32 data.max_prompt_tokens={PROMPT} rollout.max_new_tokens={RESPONSE}
    rollout.group_size={GROUP} rollout.prompts_per_step=1
    rollout.engine=transformers rollout.max_sequences=64"""
CASES = [
    "learner.zero_stage=1",
    "learner.zero_stage=2",
    "learner.zero_stage=3",
    "learner.zero_stage=2 learner.activation_checkpointing=true",
    "learner.zero_stage=2 learner.activation_checkpointing=true learner.lora_rank=32",
    "engine",
]
M_MMAP_THRESHOLD = -3


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def ids(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(MODEL.vocab_size, size=count, dtype=np.int32)


def micro_batch(responses: int, length: int) -> MicroBatch:
    [[row]] = pack([Family(ids(PROMPT), (ids(length),) * responses)], 10**6, 1)
    ones = np.ones(responses * length, np.float32)
    return MicroBatch(row, ones > 0, ones, ones, ones, None, ones < 0)


def train(config: Config, path: str, scratch: Path) -> None:
    learner = Learner(LearnerSpec(config, path, "cpu", 0, 1, str(scratch / "store")))
    small, full = micro_batch(1, 8), micro_batch(GROUP, RESPONSE)
    for batches in ([small], [small, full]):  # the peak needs AdamW's state and an earlier gradient in place
        learner.accumulate(batches)
        learner.apply(1)


def generate(config: Config, path: str, scratch: Path) -> None:
    rollout = config.rollout
    engine = TransformersEngine(
        EngineSpec(
            *("transformers", path, "fp32", "cpu", (), PROMPT + RESPONSE, 1.0),
            *(rollout.max_sequences, 1, 0.0, rollout.cpu_cache_gib, False),
        )
    )
    engine.submit([Request(0, ids(PROMPT), tuple(range(rollout.max_sequences)), Sampling(4, 0.6, 0.6))])
    while engine.busy:
        engine.step()


def measure(case: str, path: str) -> tuple[int, int]:
    config = load_config(f"{SIZES} {case.removeprefix('engine')}".split())
    footprint = Footprint(config, MODEL)
    with tempfile.TemporaryDirectory() as scratch, environment(worker_environment("cpu", Path(scratch))):
        redirect_output(Path(scratch, "log"))
        before = resident("VmRSS")
        (generate if case == "engine" else train)(config, path, Path(scratch))
        measured = resident("VmHWM") - before
    return (footprint.engine(None) if case == "engine" else footprint.learner()).peak, measured


def main() -> None:
    # Freed tensors then go back to the system at once, so that resident memory follows those in use.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with tempfile.TemporaryDirectory() as path:
        model = AutoModelForCausalLM.from_config(MODEL)
        model.save_pretrained(path)
        print(f"{model.num_parameters():,} parameters in fp32, {PROMPT + GROUP * RESPONSE:,} tokens a row")
        del model
        print("| Case | Estimate, MiB | Peak, MiB | Error |\n|---|---|---|---|", flush=True)
        for case in CASES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                estimate, peak = process.submit(measure, case, path).result()
            print(f"| {case} | {estimate >> 20} | {peak >> 20} | {estimate / peak - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
