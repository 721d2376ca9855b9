"""Weights from the first learner to every engine, in buckets, over a process group of their own."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pepo_rl.errors import RunError
from pepo_workers.rendezvous import TIMEOUT, open_store
from pepo_workers.specs import Bucket, Link

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

Weight = tuple[str, Tensor]


def plan_buckets(shapes: Iterable[tuple[str, tuple[int, ...]]], dtype: str, limit: int) -> tuple[Bucket, ...]:
    """In order. A tensor above the limit has a bucket of its own."""
    buckets: list[Bucket] = []
    room = 0
    for name, shape in shapes:
        size = math.prod(shape) * DTYPES[dtype].itemsize
        if size > room:
            buckets.append(())
            room = limit
        buckets[-1] += ((name, shape),)
        room -= size
    return tuple(buckets)


def sizes(bucket: Bucket) -> list[int]:
    """Each tensor's number of elements."""
    return [math.prod(shape) for _, shape in bucket]


class LinkBroken(Exception):
    """A receiver is gone."""


class Channel:
    def __init__(self, link: Link, rank: int, device: torch.device) -> None:
        store = open_store(link.store, link.size)
        self._link, self._device = link, device
        self._wire = device if link.backend == "nccl" else torch.device("cpu")
        self._group: Any
        if link.backend == "nccl":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = TIMEOUT
            self._group = dist.ProcessGroupNCCL(store, rank, link.size, options)
            # NCCL reads its settings, finds its peers and fails only at the first collective.
            self._group.broadcast(torch.zeros(1, device=device), 0).wait()
        else:
            self._group = dist.ProcessGroupGloo(store, rank, link.size, TIMEOUT)
        self._sums: list[Tensor] = []

    def send(self, buckets: Iterable[Sequence[Tensor]], *, keep: bool = False) -> list[Tensor]:
        """Each bucket travels while the next is gathered, so a device holds at most two.

        With `keep`, it returns a flat copy of each in main memory.
        """
        travelling, kept = None, []
        for tensors in buckets:
            self._sums += map(checksum, tensors)
            flat = torch.cat([tensor.flatten() for tensor in tensors]).to(self._wire)
            with _on_the_wire():
                if travelling:
                    travelling.wait()
                travelling = self._group.broadcast(flat, 0)
            kept += [flat.cpu()] if keep else []
        with _on_the_wire():
            if travelling:
                travelling.wait()
        return kept

    def receive(self) -> Iterator[Weight]:
        """The next bucket arrives while the caller loads this one."""
        buckets = self._link.buckets
        arriving = self._expect(buckets[0])
        for place, bucket in enumerate(buckets):
            flat, work = arriving
            work.wait()
            if place + 1 < len(buckets):
                arriving = self._expect(buckets[place + 1])
            pieces = flat.to(self._device).split(sizes(bucket))
            for (name, shape), piece in zip(bucket, pieces, strict=True):
                self._sums.append(checksum(piece))
                yield name, piece.view(shape)

    def checksums(self) -> list[int]:
        """One per tensor sent or received since the last call."""
        sums, self._sums = self._sums, []
        return torch.stack(sums).tolist()

    def _expect(self, bucket: Bucket) -> tuple[Tensor, Any]:
        # Never a reused buffer: vLLM holds on to q and k until v arrives, which may be a bucket later.
        flat = torch.empty(sum(sizes(bucket)), dtype=DTYPES[self._link.dtype], device=self._wire)
        return flat, self._group.broadcast(flat, 0)


@contextmanager
def _on_the_wire() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LinkBroken from error


def verify(link: Link, sent: Sequence[int], received: Sequence[Sequence[Sequence[int]]]) -> None:
    """`received` holds checksums by engine, then by device."""
    names = [name for bucket in link.buckets for name, _ in bucket]
    for engine, devices in enumerate(received):
        for checksums in devices:
            for name, ours, theirs in zip(names, sent, checksums, strict=True):
                if ours != theirs:
                    raise RunError(f"the weight sync gave engine {engine} a corrupt {name}")


def checksum(tensor: Tensor) -> Tensor:
    """The wrapping sum of its bits: exact, and the same on any device in any order."""
    bits = torch.int32 if tensor.element_size() == 4 else torch.int16
    return tensor.view(bits).sum(dtype=bits)
