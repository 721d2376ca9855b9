"""A Ray cluster that lasts for one job, on free ports and behind a token of its own.

The head writes its address and token to a pipe. Every other node runs this module, reads them from standard
input, and leaves when that closes. So the token is in no file and on no command line.
"""

import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pepo_rl.errors import RunError
from pepo_rl.system.resources import count_cores
from pepo_rl.system.signals import signals_blocked, stop_requests
from pepo_workers.cluster.ray_session import OBJECT_STORE_BYTES, own_head, ray_environment
from pepo_workers.cluster.reaper import reaped_scratch

_JOIN_MINUTES = 10


@contextmanager
def ray_head(ip: str, nodes: int, to_others: BinaryIO) -> Iterator[str]:
    """Yields the cluster's address once every node has joined, with its token in the environment."""
    with reaped_scratch() as scratch:
        variables = _variables(scratch)
        with own_head(scratch, variables, cpus=_cores(), ip=ip), to_others:
            yield _gather(nodes, to_others, variables["RAY_AUTH_TOKEN"])


def _gather(nodes: int, to_others: BinaryIO, token: str) -> str:
    import ray

    address = ray.get_runtime_context().gcs_address
    closed = select.poll()
    closed.register(to_others, select.POLLERR)
    if not closed.poll(0):
        to_others.write(f"{address} {token}\n".encode())
    deadline = time.monotonic() + 60 * _JOIN_MINUTES
    while (joined := sum(node["Alive"] for node in ray.nodes())) < nodes:
        if closed.poll(500):
            raise RunError("another node could not start Ray; its message is above")
        if time.monotonic() > deadline:
            raise RunError(
                f"only {joined} of {nodes} nodes joined Ray within {_JOIN_MINUTES} minutes; "
                "the nodes must be able to reach each other on any port"
            )
    return address


def join() -> int:
    """Joins the head's cluster. It ignores stop signals, as the head needs this node while it saves."""
    with stop_requests(), reaped_scratch() as scratch:
        if not (invitation := sys.stdin.readline()):
            return 0  # the head has said why it did not start
        address, token = invitation.split()
        options = {
            "address": address,
            "node-ip-address": _own_ip(address),
            "num-cpus": _cores(),
            "object-store-memory": OBJECT_STORE_BYTES,
            "temp-dir": scratch,
            # 0 is any free port. The defaults are fixed, so two jobs on a node would collide.
            **dict.fromkeys(["min-worker-port", "max-worker-port", "dashboard-agent-listen-port"], 0),
        }
        command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block"]
        output = scratch / "start.log"
        with signals_blocked(), output.open("wb") as file:
            node = subprocess.Popen(
                [*command, *(f"--{name}={value}" for name, value in options.items())],
                env=os.environ | _variables(scratch) | {"RAY_AUTH_TOKEN": token},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        while not select.select([sys.stdin], [], [], 1)[0]:
            # Failing ends every other node too, so one that had joined leaves its loss to the driver.
            if node.poll() is not None and not (scratch / "ray_current_cluster").exists():
                print(f"Ray did not start on {socket.gethostname()}:\n{output.read_text()}", file=sys.stderr)
                return 1
    return 0


def _variables(scratch: Path) -> dict[str, str]:
    return ray_environment(scratch) | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # 0 keeps Ray to loopback, on Linux too
        "RAY_enable_worker_prestart": "0",  # or Ray starts an idle Python for every core
        "RAY_prestart_worker_first_driver": "0",
    }


def _cores() -> int:
    """Slurm binds a job to its cores only where it is set up to."""
    return min(count_cores(), int(os.environ.get("SLURM_CPUS_ON_NODE", sys.maxsize)))


def _own_ip(head: str) -> str:
    """The address from which this node reaches the head. No packet is sent."""
    host, _, port = head.rpartition(":")
    family, kind, *_, target = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


if __name__ == "__main__":
    sys.exit(join())
