"""Where the members of a process group find each other: a file on one machine, a socket across several."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from urllib.parse import urlsplit

import torch.distributed as dist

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
