"""Where the members of a process group find each other: a file on one machine, a socket across several."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from pepo_workers.specs import CONNECT_SECONDS, GAVE_UP, not_connected

TIMEOUT = timedelta(hours=24)  # of a collective. The driver gives up first, after cluster.timeout_minutes


@contextmanager
def serve_store(host: str) -> Iterator[str]:
    """Yields an address that ends in a slash. Each group adds a name of its own."""
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    listener = socket.create_server((host, 0), family=family)  # or it would listen on every interface
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    try:
        yield f"tcp://{name}:{port}/"
    finally:
        del store


def open_store(address: str, size: int) -> dist.Store:
    store: dist.Store
    if address.startswith("tcp://"):
        url = urlsplit(address)
        assert url.hostname and url.port
        store = dist.PrefixStore(url.path, dist.TCPStore(url.hostname, url.port))
    else:
        store = dist.FileStore(address, size)
    store.set_timeout(TIMEOUT)
    return store


def join_learners(address: str, rank: int, ranks: int, device: torch.device) -> None:
    """Makes the learners torch's default process group, and proves that it works."""
    store, backend = open_store(address, ranks), "nccl" if device.type == "cuda" else "gloo"
    store.set(f"arrived-{rank}", "")  # a rank that is slow to start is no fault of the network's
    store.wait([f"arrived-{other}" for other in range(ranks)])
    with connecting("the learners", backend, ranks):
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=TIMEOUT)
        if ranks > 1:  # NCCL connects at the first collective, and uses all its channels only for a large one
            dist.all_reduce(ones := torch.ones(1 << 22, device=device))
            ones.sum().item()


@contextmanager
def connecting(who: str, backend: str, size: int) -> Iterator[None]:
    """Nothing interrupts NCCL's start, so if it hangs the process ends, and leaves the cause in its log."""

    def give_up() -> None:
        os.write(2, f"\n{GAVE_UP}{not_connected(who, backend)}\n".encode())
        os._exit(1)

    timer = threading.Timer(CONNECT_SECONDS, give_up)
    if size > 1:  # a group of one may be in the driver's own process
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
