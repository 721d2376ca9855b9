"""The weight sync between pools that take turns on one machine: through memory that both map."""

import os
import weakref
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from pepo_workers.rendezvous import open_store
from pepo_workers.specs import Link
from pepo_workers.transfer import DTYPES, Channel, Weight, checksum, sizes


class Mailbox:
    """As `Channel`, with no socket. NCCL refuses two ranks on one GPU, and gloo makes two more copies."""

    def __init__(self, link: Link, rank: int, device: torch.device) -> None:
        self._link, self._device, self._store = link, device, open_store(link.store, link.size)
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
        self._sums: list[Tensor] = []

    def send(self, buckets: Iterable[Sequence[Tensor]], *, keep: bool = False) -> list[Tensor]:
        for tensors, flat, bucket in zip(buckets, self._flats, self._link.buckets, strict=True):
            for tensor, piece in zip(tensors, flat.split(sizes(bucket)), strict=True):
                piece.copy_(tensor.flatten())
                self._sums.append(checksum(tensor))
        self._syncs += 1
        self._store.set(str(self._syncs), "sent")
        return self._flats if keep else []

    def receive(self) -> Iterator[Weight]:
        self._syncs += 1
        self._store.wait([str(self._syncs)])
        for bucket, flat in zip(self._link.buckets, self._flats, strict=True):
            for (name, shape), piece in zip(bucket, flat.to(self._device).split(sizes(bucket)), strict=True):
                self._sums.append(checksum(piece))
                yield name, piece.view(shape)

    def checksums(self) -> list[int]:
        sums, self._sums = self._sums, []
        return torch.stack(sums).tolist()


def open_link(link: Link, rank: int, device: torch.device) -> Channel | Mailbox:
    return (Mailbox if link.backend == "memory" else Channel)(link, rank, device)
