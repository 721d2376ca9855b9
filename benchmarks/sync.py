"""The parts of a weight sync that come on top of vLLM's own reload, one at a time, on a CPU."""

import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM

from benchmarks import work
from pepo_workers.specs import Link
from pepo_workers.sync.buckets import BUCKET_BYTES, plan_buckets
from pepo_workers.sync.channel import Channel, checksum


def sync_parts(scratch: Path) -> dict[str, float]:
    model = AutoModelForCausalLM.from_pretrained(work.MODEL, dtype=torch.float32).requires_grad_(False)
    weights = {name: weight.clone() for name, weight in model.named_parameters()}
    buckets = plan_buckets(((name, tuple(w.shape)) for name, w in weights.items()), "fp32", BUCKET_BYTES)

    def seconds(part: Callable[[], object]) -> float:
        return median(timeit.repeat(part, number=1, repeat=5))

    def transfer_seconds(backend: str) -> float:
        link = Link(str(scratch / backend), 2, backend, "fp32", buckets)
        with ThreadPoolExecutor(2) as threads:
            sender, receiver = threads.map(lambda rank: Channel(link, rank, torch.device("cpu")), (0, 1))

            def transfer() -> None:
                received = threads.submit(lambda: sum(1 for _ in receiver.receive()))
                sender.send([weights[name] for name, _ in bucket] for bucket in buckets)
                received.result()

            return seconds(transfer)

    return {
        "checksums_one_side": seconds(lambda: [checksum(weight) for weight in weights.values()]),
        **{backend: transfer_seconds(backend) for backend in ("memory", "gloo")},
    }
