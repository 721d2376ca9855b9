"""The transport between pools with devices of their own: a process group, over NCCL or gloo."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pepo_rl.model.dtypes import DTYPES
from pepo_workers.specs import Bucket, Link
from pepo_workers.sync.buckets import sizes
from pepo_workers.sync.rendezvous import TIMEOUT, open_store


class LinkBroken(Exception):
    """A receiver is gone."""


class Broadcast:
    fault: str | None = None

    def __init__(self, link: Link, rank: int, device: torch.device) -> None:
        store = open_store(link.store, link.size)
        self._link = link
        self._wire = device if link.backend == "nccl" else torch.device("cpu")
        self._copier = torch.cuda.Stream(device) if link.keeps and self._wire.type == "cuda" else None
        self._group: Any
        if link.backend == "nccl":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = TIMEOUT
            self._group = dist.ProcessGroupNCCL(store, rank, link.size, options)
            # NCCL reads its settings, finds its peers and fails only at the first collective.
            self._group.broadcast(torch.zeros(1, device=device), 0).wait()
        else:
            self._group = dist.ProcessGroupGloo(store, rank, link.size, TIMEOUT)

    def send(self, buckets: Iterable[Sequence[Tensor]]) -> list[Tensor]:
        """Each bucket travels while the next is gathered, and is kept where the link says so."""
        travelling, kept = None, []
        for tensors in buckets:
            flat = torch.cat([tensor.flatten() for tensor in tensors]).to(self._wire)
            with _on_the_wire():
                if travelling:
                    travelling.wait()
                travelling = self._group.broadcast(flat, 0)
            kept += [self._in_main_memory(flat)] if self._link.keeps else []
        with _on_the_wire():
            if travelling:
                travelling.wait()
        return kept

    def receive(self) -> Iterator[Tensor]:
        """The next bucket arrives while the caller loads this one."""
        flat, work = self._expect(self._link.buckets[0])
        for bucket in self._link.buckets[1:]:
            work.wait()
            arrived, (flat, work) = flat, self._expect(bucket)
            yield arrived
        work.wait()
        yield flat

    def _in_main_memory(self, flat: Tensor) -> Tensor:
        """Nothing waits for the copy, so synchronise the device before reading it. torch reuses its pages."""
        if not self._copier:
            return flat
        self._copier.wait_stream(torch.cuda.current_stream(self._wire))
        flat.record_stream(self._copier)
        with torch.cuda.stream(self._copier):
            return flat.to("cpu", non_blocking=True)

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
