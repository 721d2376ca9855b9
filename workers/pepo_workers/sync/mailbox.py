"""The transport between pools that take turns on one node: memory that both map.

NCCL refuses two ranks on one GPU, and gloo would make two more copies.
"""

import os
import weakref
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from pepo_rl.model.dtypes import DTYPES
from pepo_workers.specs import Link
from pepo_workers.sync.buckets import sizes
from pepo_workers.sync.rendezvous import open_store


class Mailbox:
    fault: str | None = None

    def __init__(self, link: Link, rank: int, device: torch.device) -> None:
        self._link, self._store = link, open_store(link.store, link.size)
        lengths = [sum(sizes(bucket)) for bucket in link.buckets]
        size, dtype = sum(lengths), DTYPES[link.dtype]
        if rank == 0:  # unlike a file in /dev/shm, it has no quota and ends with its processes
            descriptor = os.memfd_create("pepo-weights")
            weakref.finalize(self, os.close, descriptor)
            os.ftruncate(descriptor, size * dtype.itemsize)
            self._store.set("path", f"/proc/{os.getpid()}/fd/{descriptor}")
        memory = torch.from_file(self._store.get("path").decode(), shared=True, size=size, dtype=dtype)
        self._flats = list(memory.split(lengths))
        self._syncs = 0

    def send(self, buckets: Iterable[Sequence[Tensor]]) -> None:
        for tensors, flat, bucket in zip(buckets, self._flats, self._link.buckets, strict=True):
            for tensor, piece in zip(tensors, flat.split(sizes(bucket)), strict=True):
                piece.copy_(tensor.flatten())
        self._syncs += 1
        self._store.set(str(self._syncs), "sent")

    def receive(self) -> Iterator[Tensor]:
        self._syncs += 1
        self._store.wait([str(self._syncs)])
        yield from self._flats
