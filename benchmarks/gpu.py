"""`python -m benchmarks.gpu`: measures one GPU with random weights, and with no network, Ray or vLLM.

It prints a line of JSON for each part as it ends. The status is 1 if a kernel or the hand-over fell back.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks import call, synthetic
from benchmarks.processes import process_cluster
from pepo_launch.jobs.inputs import Inputs, load_inputs
from pepo_launch.settings.compose import load_config
from pepo_rl.config.schema import Config
from pepo_rl.model.dtypes import DTYPES
from pepo_rl.model.flops import training_flops
from pepo_rl.model.packing import pack
from pepo_rl.records import Family, MicroBatch
from pepo_workers.cluster.pools import WorkerPools, open_pools
from pepo_workers.cluster.weight_sync import transports
from pepo_workers.planning.cost import CostModel, Workload
from pepo_workers.planning.footprint import Footprint
from pepo_workers.planning.hardware import FULL, GIB, Hardware, local_hardware, measured_core
from pepo_workers.planning.placement import Placement
from pepo_workers.planning.planner import place
from pepo_workers.planning.room import make_room

_LEFT_OUT = [
    "vLLM: its speed, its sleep and drafted tokens. The step uses the far slower transformers engine",
    "Ray, NCCL and every GPU but the first",
]
_SAVINGS = ["", "learner.lora_rank=32"]  # the first that is estimated to fit is added to the recipe
_STEP = "rollout.prompts_per_step=8 rollout.max_new_tokens=256 learner.updates_per_step=2 run.steps=2"
_TINY = "rollout.max_new_tokens=24 data.max_prompt_tokens=128 learner.max_tokens_per_micro_batch=256"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, on a CPU where there is no GPU")
    tiny = parser.parse_args(argv).tiny
    hardware = local_hardware()
    if not (hardware.gpus or tiny):
        parser.error("torch finds no GPU; --tiny runs on a CPU")
    hardware = replace(hardware, gpus=1) if hardware.gpus else replace(hardware, card=measured_core())
    name = torch.cuda.get_device_name(0) if hardware.gpus else "CPU"
    _show("machine", {"device": name, "peak_of": hardware.card.name, "torch": torch.__version__})
    left_out, fallbacks, began = list(_LEFT_OUT), [], time.perf_counter()
    if hardware.gpus:
        _show("kernels", _apart("kernels:kernel_bandwidth"))
    else:
        left_out.append("the kernels and CUDA IPC, which a CPU lacks. Its peak is a measured one")
    for shape in ["tiny"] if tiny else ["qwen3_1_7b", "qwen3_4b"]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            if words := _settings(shape, folder, hardware):
                fallbacks += _measure(shape, words, folder, hardware)
            else:
                left_out.append(f"{shape}, which is not expected to fit even with LoRA")
    _show("summary", {"left_out": left_out, "fell_back": fallbacks, "seconds": time.perf_counter() - began})
    return int(bool(fallbacks))


def _placed(words: list[str], hardware: Hardware, model: Any) -> tuple[Config, Placement]:
    config, placement = place(load_config(words), hardware, model)
    return make_room(config, placement, hardware, model), placement


def _settings(shape: str, folder: Path, hardware: Hardware) -> list[str] | None:
    model = synthetic.describe_model(shape, folder / "model")
    words = ["recipe=paper", *_TINY.split()] if shape == "tiny" else [f"recipe={shape}"]
    words += [*synthetic.made_up_run(folder, flat_share=0), "rollout.engine=transformers", "learner.lr=1e-7"]
    for saving in _SAVINGS:
        config, _ = _placed(chosen := [*words, *saving.split()], hardware, model)
        memory = hardware.card.memory
        if not hardware.gpus or max(Footprint(config, model).on_gpus(memory, True)) <= FULL * memory:
            return chosen
    return None


def _measure(shape: str, words: list[str], folder: Path, hardware: Hardware) -> list[str]:
    """Returns what fell back."""
    model = synthetic.describe_model(shape, folder / "model")
    config, placement = _placed(words, hardware, model)
    _apart("gpu:save_random_weights", model, folder / "model", placement.device, config.model.dtype)
    inputs, logs = load_inputs(config, placement), folder / "run" / "logs"
    with (
        process_cluster(placement.device) as cluster,
        synthetic.in_place_of_ray(cluster),
        open_pools(config, placement, inputs.engine_spec, logs) as pools,
    ):
        _show(f"{shape}/learner", _learner(inputs, pools, hardware))
        _show(f"{shape}/hand_over", _hand_over(pools))
        used, wanted = pools.weight_sync.backend, transports(placement, 1)[0]

    step = {word.partition("=")[0]: word for word in [*_STEP.split(), *words]}
    inputs = replace(inputs, config=_placed(list(step.values()), hardware, model)[0])
    with process_cluster(placement.device) as cluster, synthetic.in_place_of_ray(cluster):
        _show(f"{shape}/step", _step(inputs, hardware))
    return [*failed_self_checks(logs), *[f"the hand-over went by {used}, not by {wanted}"] * (used != wanted)]


def save_random_weights(model: Any, folder: Path, device: str, dtype: str) -> None:
    with torch.device(device):
        AutoModelForCausalLM.from_config(model, dtype=DTYPES[dtype]).save_pretrained(folder)


def failed_self_checks(logs: Path) -> list[str]:
    lines = [line for log in logs.glob("*.log") for line in log.read_text(errors="replace").splitlines()]
    return sorted(
        {line.partition("Warning: ")[2] for line in lines if "failed its self-check" in line} - {""}
    )


def _learner(inputs: Inputs, pools: WorkerPools, hardware: Hardware) -> dict[str, Any]:
    """Updates of four full micro-batches of the longest responses. The first warms up."""
    config, model, random = inputs.config, inputs.model.config, np.random.default_rng(0)
    footprint, lora = Footprint(config, model), config.learner.lora_rank > 0

    def ids(count: int) -> np.ndarray:
        return random.integers(model.vocab_size, size=count, dtype=np.int32)

    count = -(-(footprint.row_tokens - 100) // config.rollout.max_new_tokens)
    responses = tuple(np.array_split(ids(footprint.row_tokens - 100), count))
    [[row]] = pack([Family(ids(100), responses)], footprint.row_tokens, 1)
    ones = np.ones(len(row.targets), np.float32)
    rounds = 4 * [[MicroBatch(row, ones > 0, ones, ones, ones, None, ones < 0)]]
    pools.learners_turn()
    for _ in range(2):
        pools.usage()
        passes = _seconds(pools.learners.accumulate, rounds)
        update = _seconds(pools.learners.apply, 4 * len(ones))
    peak = hardware.card.peak(config.model.dtype) * (1 if hardware.gpus else hardware.cores)
    return {
        "activation_checkpointing": config.learner.activation_checkpointing,
        "lora_rank": config.learner.lora_rank,
        "row_tokens": len(row.input_ids),
        "tokens_per_second": 4 * len(row.input_ids) / passes,
        "mfu": 4 * training_flops(footprint.shape, row, len(ones), lora) / passes / peak,
        "update_seconds": update,
        "peak_gib": pools.usage().peak_memory / GIB,
        "planned_peak_gib": footprint.learner().peak / GIB,
    }


def _hand_over(pools: WorkerPools) -> dict[str, Any]:
    """The second round, as the first also pins main memory."""
    for version in (1, 2):
        seconds = {
            "to_the_engine_seconds": _seconds(pools.engines_turn),
            "weights_seconds": _seconds(pools.sync, version),
            "to_the_learner_seconds": _seconds(pools.learners_turn),
        }
    return {"transport": pools.weight_sync.backend, **seconds}


def _step(inputs: Inputs, hardware: Hardware) -> dict[str, Any]:
    last = synthetic.train(inputs)[-1]
    work = Workload(last["response_length"], last["trained_tokens"] / last["response_tokens"], 100)
    planned = CostModel(inputs.config, inputs.model.config, inputs.placement, hardware).step(work)
    names = "step_seconds rollout_seconds train_seconds sync_seconds response_tokens logprob_mismatch"
    return {name: last[name] for name in names.split()} | {"planned_step_seconds": planned.seconds}


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def _apart(function: str, *arguments: Any) -> Any:
    """In a process that then ends, and leaves the GPU empty."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(call, function, arguments).result()


def _show(part: str, result: dict[str, Any]) -> None:
    print(json.dumps({part: result}), flush=True)


if __name__ == "__main__":
    sys.exit(main())
