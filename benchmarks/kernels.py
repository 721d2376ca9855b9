"""The model path against the machine's limits: `python benchmarks/kernels.py [MEASURE…]` prints JSON."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from pepo_rl.model.flops import training_flops
from pepo_rl.model.head import Head
from pepo_rl.model.packing import pack
from pepo_rl.model.token_stats import token_stats
from pepo_rl.records import Family
from pepo_workers.determinism import avoid_unsuitable_kernels
from pepo_workers.learner import peak

TOKENS, WORDS = 16_384, 151_936
Clock = Callable[[], float]


def best_seconds(work: Callable[[], object], device: torch.device, repeats: int, clock: Clock) -> float:
    """The fastest of several runs, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = clock()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(clock() - start)
    return min(times[1:])


def peak_allocated(work: Callable[[], object], device: torch.device) -> int:
    """The most bytes of tensors that `work` holds at once, beyond those that existed before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    assert trace.profiler is not None and trace.profiler.kineto_results is not None
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def training_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def matrix_peak(device: torch.device | str, clock: Clock = time.perf_counter) -> dict[str, Any]:
    """As the learner measures it for its utilisation."""
    device = torch.device(device)
    rate = peak.matrix_peak(device, dtype := training_dtype(device), clock)
    return {"flops_per_second": rate, "dtype": str(dtype), "threads": torch.get_num_threads()}


def head_memory(device: torch.device | str) -> dict[str, Any]:
    """Forward and backward with entropies. A CPU gets a narrow hidden size, to finish in seconds."""
    device = torch.device(device)
    width, dtype = 2560 if device.type == "cuda" else 16, training_dtype(device)
    head = Head(torch.nn.Parameter(torch.randn(WORDS, width, device=device, dtype=dtype) / width**0.5))
    hidden = torch.randn(TOKENS, width, device=device, dtype=dtype, requires_grad=True)
    targets = torch.randint(WORDS, (TOKENS,), device=device)
    most = peak_allocated(lambda: torch.stack(head(hidden, targets, 0.6)).sum().backward(), device)
    extra = (most - head.weight.nbytes) / 2**30
    return {"extra_gib": extra, "tokens": TOKENS, "words": WORDS, "hidden_size": width, "dtype": str(dtype)}


def sampler_cost(device: torch.device | str, clock: Clock = time.perf_counter) -> dict[str, Any]:
    """What exact entropies add to one decode step of 64 sequences."""
    device = torch.device(device)
    logits = 4 * torch.randn(64, 49_152, device=device)
    work = partial(token_stats, logits, torch.full((64,), 0.6, device=device), 1.0)
    return {"milliseconds": 1000 * best_seconds(work, device, 20, clock), "shape": list(logits.shape)}


def learner_pass(
    device: torch.device | str,
    path: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    clock: Clock = time.perf_counter,
) -> dict[str, Any]:
    """Forward and backward, without DeepSpeed, on one row of groups of eight random responses."""
    from pepo_rl.model.architecture import shape_of
    from pepo_rl.model.policy import load_policy

    avoid_unsuitable_kernels()
    device, rng = torch.device(device), np.random.default_rng(0)
    policy = load_policy(path, dtype=training_dtype(device)).to(device)

    def ids(length: int) -> np.ndarray:
        return rng.integers(0, policy.model.config.vocab_size, length, dtype=np.int32)

    longest = 1024 if device.type == "cuda" else 64
    lengths = rng.integers(longest // 2, longest + 1, (2, 8))
    [[row]] = pack([Family(ids(80), tuple(map(ids, group))) for group in lengths], 2**20, 1)
    seconds = best_seconds(lambda: policy(row, 0.6)[0].sum().backward(), device, 2, clock)
    rate = training_flops(shape_of(policy.model.config), row, len(row.targets)) / seconds
    return {
        "tokens": len(row.input_ids),
        "tokens_per_second": len(row.input_ids) / seconds,
        "flops_per_second": rate,
        "share_of_matrix_peak": rate / matrix_peak(device, clock)["flops_per_second"],
    }


def kernel_bandwidth() -> dict[str, Any]:
    """Bytes read and written by each Triton kernel per second, as a share of a plain copy's. GPU only."""
    from pepo_rl.model import kernels

    device, rows = torch.device("cuda"), 8192
    logits = torch.randn(rows, WORDS, device=device, dtype=torch.bfloat16)
    temperatures, terms = torch.full((rows,), 0.6, device=device), torch.ones(rows, 4, device=device) / 10
    targets, copy = torch.randint(WORDS, (rows,), device=device), torch.empty_like(logits)

    def rate(passes: int, work: Callable[..., object], *arguments: object) -> float:
        return passes * logits.nbytes / best_seconds(partial(work, *arguments), device, 10, time.perf_counter)

    limit = rate(2, copy.copy_, logits)
    return {
        "copy_bytes_per_second": limit,
        "token_stats": rate(1, kernels.token_stats, logits, temperatures, 1.0) / limit,
        "head_forward": rate(1, kernels.token_stats, logits, None, 0.6) / limit,
        "head_backward": rate(2, kernels.logit_gradient_, copy, targets, terms, 0.6) / limit,
    }


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help="function names from this file; all by default")
    parser.add_argument("--cpu-time", action="store_true", help="one thread's CPU time, for a busy machine")
    arguments = parser.parse_args()
    if arguments.cpu_time:
        torch.set_num_threads(1)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    measures: dict[str, Callable[[], dict[str, Any]]] = {
        "matrix_peak": partial(matrix_peak, device, clock=clock),
        "sampler_cost": partial(sampler_cost, device, clock=clock),
        "learner_pass": partial(learner_pass, device, clock=clock),
        "head_memory": partial(head_memory, device),
    }
    if device == "cuda":
        measures["kernel_bandwidth"] = kernel_bandwidth
    if unknown := set(arguments.measures) - set(measures):
        parser.error(f"no measure {min(unknown)!r} on this device; choose from {', '.join(measures)}")
    print(json.dumps({name: measures[name]() for name in arguments.measures or measures}, indent=2))


if __name__ == "__main__":
    main()
