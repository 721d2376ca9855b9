"""One end of the link. It takes a checksum of every tensor that passes, on the device that holds it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from pepo_rl.errors import RunError
from pepo_workers.specs import Link
from pepo_workers.sync.broadcast import Broadcast
from pepo_workers.sync.buckets import Weight, sizes
from pepo_workers.sync.ipc import DeviceBuffer
from pepo_workers.sync.mailbox import Mailbox


class Transport(Protocol):
    """One end of a way to pass buckets. The sender is rank 0."""

    fault: str | None  # why it cannot be used, as both ends find

    def send(self, buckets: Iterable[Sequence[Tensor]]) -> list[Tensor] | None: ...

    def receive(self) -> Iterator[Tensor]:
        """Each bucket, flat."""


_TRANSPORTS: dict[str, Callable[[Link, int, torch.device], Transport]] = {
    "nccl": Broadcast,
    "gloo": Broadcast,
    "ipc": DeviceBuffer,
    "memory": Mailbox,
}


class Channel:
    def __init__(self, link: Link, rank: int, device: torch.device) -> None:
        self._link, self._device = link, device
        self._transport = _TRANSPORTS[link.backend](link, rank, device)
        self.fault = self._transport.fault
        self._sums: list[Tensor] = []

    def send(self, buckets: Iterable[Sequence[Tensor]]) -> list[Tensor]:
        """Where the link keeps them, it returns a flat copy of each bucket in main memory."""
        return self._transport.send(map(self._summed, buckets)) or []

    def receive(self) -> Iterator[Weight]:
        for bucket, flat in zip(self._link.buckets, self._transport.receive(), strict=True):
            pieces = self._summed(flat.to(self._device).split(sizes(bucket)))
            yield from (
                (name, piece.view(shape)) for (name, shape), piece in zip(bucket, pieces, strict=True)
            )

    def checksums(self) -> list[int]:
        """One per tensor sent or received since the last call."""
        sums, self._sums = self._sums, []
        return torch.stack(sums).tolist()

    def _summed(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        self._sums += map(checksum, tensors)
        return tensors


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
