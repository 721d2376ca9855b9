"""The transport between a learner and an engine on one GPU: a buffer there that both map, by CUDA IPC.

A bucket at a time goes through it. The two ends take turns over a socket, whose closing tells each that the
other is gone.
"""

import inspect
import pickle
import uuid
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Client, Listener
from multiprocessing.reduction import ForkingPickler

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from pepo_rl.model.dtypes import DTYPES
from pepo_rl.model.self_check import noise
from pepo_workers.allocator import fixed_segments
from pepo_workers.specs import Link
from pepo_workers.sync.broadcast import LinkBroken
from pepo_workers.sync.buckets import sizes
from pepo_workers.sync.rendezvous import open_store

_CHECKED = 1024  # elements


class DeviceBuffer:
    def __init__(self, link: Link, rank: int, device: torch.device) -> None:
        """The sender is given its pair's link. `fault` says, at both ends, why it cannot be used."""
        link = link.pair(rank) if rank else link
        self._link, self._device = link, device
        store, secret = open_store(link.store, link.size), link.store.encode()
        pattern = noise(_CHECKED, seed=0, device=device, dtype=DTYPES[link.dtype])
        if rank == 0:
            name = f"pepo-{uuid.uuid4().hex}"
            with Listener(f"\0{name}", "AF_UNIX", authkey=secret) as listener:
                store.set("socket", name)
                self._peer = listener.accept()
            self.fault = self._offer(pattern)
        else:
            self._peer = Client(f"\0{store.get('socket').decode()}", "AF_UNIX", authkey=secret)
            self.fault = self._take(pattern)

    def send(self, buckets: Iterable[Sequence[Tensor]]) -> None:
        for tensors, bucket in zip(buckets, self._link.buckets, strict=True):
            torch.cat([tensor.flatten() for tensor in tensors], out=self._buffer[: sum(sizes(bucket))])
            try:
                self._signal()
                self._peer.recv()
            except (EOFError, OSError) as error:
                raise LinkBroken from error

    def receive(self) -> Iterator[Tensor]:
        for bucket in self._link.buckets:
            self._peer.recv()
            flat = self._buffer[: sum(sizes(bucket))].clone()  # vLLM holds on to q and k until v arrives
            self._signal()
            yield flat

    def _offer(self, pattern: Tensor) -> str | None:
        with fixed_segments():
            self._buffer = pattern.new_zeros(max(_CHECKED, *(sum(sizes(b)) for b in self._link.buckets)))
        try:
            self._peer.send(bytes(ForkingPickler.dumps(reduce_tensor(self._buffer))))
        except RuntimeError as error:
            self._peer.send(_brief(error))
        if fault := self._peer.recv():
            return fault
        self._buffer[:_CHECKED] = pattern  # only now, so that a copy could not pass for a mapping
        self._signal()
        return self._peer.recv()

    def _take(self, pattern: Tensor) -> str | None:
        offer = self._peer.recv()
        fault = offer if isinstance(offer, str) else self._map(offer)
        self._peer.send(fault)
        if not fault:
            self._peer.recv()
            fault = None if self._buffer[:_CHECKED].equal(pattern) else "a test pattern did not arrive"
            self._peer.send(fault)
        return fault

    def _map(self, offer: bytes) -> str | None:
        try:
            rebuild, values = pickle.loads(offer)
            arguments = inspect.signature(rebuild).bind(*values).arguments
            if self._device.type == "cuda":  # each process numbers the GPUs that it sees from 0
                arguments["storage_device"] = torch.empty(0, device=self._device).device.index
            self._buffer = rebuild(**arguments)
        except Exception as error:  # containers and drivers refuse it in many ways
            return _brief(error)
        return None

    def _signal(self) -> None:
        """Tells the other end that this one is done with the buffer."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self._peer.send(None)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]
