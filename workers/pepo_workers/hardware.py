"""The devices that a job has, and what the known cards can do."""

from __future__ import annotations

import shutil
import subprocess
import time
from dataclasses import dataclass, replace

from pepo_rl.allowance import count_cores, main_memory

GIB = 2**30
NODE_GPUS = 8  # where a cluster is only planned for


@dataclass(frozen=True)
class Card:
    """One GPU by its maker's figures, or one core of a CPU as measured."""

    name: str
    memory: int  # bytes that a process can have
    bandwidth: float  # of that memory, in bytes a second
    bf16_peak: float  # dense FLOP/s
    fp32_peak: float
    link: float  # bytes a second to another GPU of its node
    exclusive: bool = False  # it is set to serve one process at a time

    def peak(self, dtype: str) -> float:
        return self.bf16_peak if dtype == "bf16" else self.fp32_peak


CARDS = {
    card.name: card
    for card in (
        Card("H200", 140 * GIB, 4.8e12, 989e12, 67e12, 450e9),
        Card("H100", 79 * GIB, 3.35e12, 989e12, 67e12, 450e9),  # SXM
        Card("A100", 79 * GIB, 2.04e12, 312e12, 19.5e12, 300e9),  # SXM, 80 GB
        Card("L40S", 44 * GIB, 0.864e12, 362e12, 91.6e12, 25e9),
        Card("4090", 23 * GIB, 1.008e12, 165e12, 82.6e12, 25e9),
    )
}


@dataclass(frozen=True)
class Hardware:
    """Totals over the nodes that workers can go on."""

    gpus: int
    cores: int
    nodes: int = 1
    card: Card = CARDS["H100"]  # the smallest of the GPUs

    @property
    def node_gpus(self) -> int:
        return -(-self.gpus // self.nodes)


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def local_hardware() -> Hardware:
    card = local_card()
    return Hardware(count_gpus(), count_cores(), card=card) if card else Hardware(0, count_cores())


def local_card() -> Card | None:
    import torch

    devices = [torch.cuda.get_device_properties(index) for index in range(count_gpus())]
    smallest = min(devices, key=lambda device: device.total_memory, default=None)
    if not smallest:
        return None
    query = [shutil.which("nvidia-smi") or "true", "--query-gpu=compute_mode", "--format=csv,noheader"]
    modes = subprocess.run(query, capture_output=True, text=True).stdout
    return replace(card_like(smallest.total_memory, smallest.name), exclusive="Exclusive" in modes)


def card_like(memory: int, name: str = "") -> Card:
    """The known card of that name, or else the nearest in memory, with this memory."""
    named = [card for card in CARDS.values() if card.name in name.replace("-", " ").split()]
    return replace(min(named or CARDS.values(), key=lambda card: abs(card.memory - memory)), memory=memory)


def measured_core() -> Card:
    """Takes about a second."""
    import torch

    from pepo_workers.learner.peak import matrix_peak

    threads, values, best = torch.get_num_threads(), torch.ones(2**26), float("inf")
    for _ in range(5):
        began = time.perf_counter()
        values.sum()
        best = min(best, time.perf_counter() - began)
    peak = matrix_peak(torch.device("cpu"), torch.float32) / threads
    bandwidth = values.nbytes / best / threads
    return Card("CPU", main_memory(), bandwidth, peak, peak, bandwidth)
