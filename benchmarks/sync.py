"""The parts of a weight sync that come on top of vLLM's own reload, one at a time, on a CPU."""

import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks import work
from pepo_workers.specs import BUCKET_BYTES, Link
from pepo_workers.transfer import Channel, checksum, plan_buckets


def sync_parts(scratch: Path) -> dict[str, float]:
    model = AutoModelForCausalLM.from_pretrained(work.MODEL, dtype=torch.float32).requires_grad_(False)
    weights = {name: weight.clone() for name, weight in model.named_parameters()}
    buckets = plan_buckets(((name, tuple(w.shape)) for name, w in weights.items()), "fp32", BUCKET_BYTES)
    link = Link(str(scratch / "store"), 2, "gloo", "fp32", buckets)
    with ThreadPoolExecutor(2) as threads:
        sender, receiver = threads.map(lambda rank: Channel(link, rank, torch.device("cpu")), (0, 1))

        def transfer() -> None:
            received = threads.submit(lambda: sum(1 for _ in receiver.receive()))
            sender.send([weights[name] for name, _ in bucket] for bucket in buckets)
            received.result()

        parts = {
            "checksums_one_side": lambda: [checksum(weight) for weight in weights.values()],
            "bucketing": lambda: [torch.cat([weights[n].flatten() for n, _ in b]).numel() for b in buckets],
            "transfer_with_both": transfer,
        }
        return {name: sorted(timeit.repeat(part, number=1, repeat=5))[2] for name, part in parts.items()}
