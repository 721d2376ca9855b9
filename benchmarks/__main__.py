"""`python -m benchmarks [MEASURE…]`: every figure in docs/performance.md, as JSON. Keep the machine idle."""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import call
from pepo_workers.cluster.environment import CPU_WORKER, environment, worker_environment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help="all by default")
    parser.add_argument("--data", default="word_problems", help="problems with numbers as answers")
    parser.add_argument("--steps", type=int, default=3, help="of each trainer; the first is not counted")
    options = parser.parse_args()
    device, data, steps = "cuda" if torch.cuda.is_available() else "cpu", options.data, options.steps
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        measures = {
            "vllm": ("work:whole_step", "vllm", data, steps, scratch),
            "transformers": ("work:whole_step", "transformers", data, steps, scratch),
            "trl": ("peer:trl_step", data, steps, scratch),
            "engine": ("engine:engine_costs", data),
            "sync": ("sync:sync_parts", scratch),
            "streaming": ("streaming:streaming_gain", scratch),
            "credit": ("credit:credit_seconds",),
            "matrix_peak": ("kernels:matrix_peak", device),
            "head_memory": ("kernels:head_memory", device),
        }
        if device == "cuda":
            measures |= {
                "kernels": ("kernels:kernel_bandwidth",),
                "learner": ("kernels:learner_pass", device, "Qwen/Qwen3-0.6B"),
            }
            if torch.cuda.device_count() < 2:
                del measures["streaming"]
        if unknown := set(options.measures) - set(measures):
            parser.error(f"no measure {min(unknown)!r} here; choose from {', '.join(measures)}")
        # The peer gets the allocator settings that our own workers get.
        with environment(worker_environment(device, scratch) | (CPU_WORKER if device == "cpu" else {})):
            for name in options.measures or measures:
                function, *arguments = measures[name]
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    result = process.submit(call, function, tuple(arguments)).result()
                print(json.dumps({name: result}), flush=True)


if __name__ == "__main__":
    main()
