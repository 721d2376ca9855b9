"""The process that imports the tools and the environment, and forks a worker for each episode.

It runs none of their calls itself, so every worker begins with the modules as they were imported.
"""

import contextlib
import fcntl
import gc
import json
import os
import pickle
import signal
import socket
import stat
import struct
from typing import Any

from pepo_rl.episodes.failures import CallFailed, describe
from pepo_rl.episodes.tools import episode_digests
from pepo_rl.episodes.user_calls import UserCalls
from pepo_rl.episodes.workers import INTERRUPT
from pepo_rl.errors import UserError
from pepo_rl.system.child import inherited_socket


class Interrupted(KeyboardInterrupt):
    """Of a kind that `except Exception` and asyncio let through."""


def _interrupt(*_: object) -> None:
    signal.signal(INTERRUPT, signal.SIG_IGN)
    raise Interrupted("the call was here when its time ran out")


def _reply(calls: UserCalls, request: tuple[Any, ...]) -> tuple[Any, tuple[str, ...]]:
    """The result, or else the arguments of a CallFailed."""
    try:
        try:
            signal.signal(INTERRUPT, _interrupt)
            return calls.run(*request), ()
        finally:
            signal.signal(INTERRUPT, signal.SIG_IGN)
    except CallFailed as failure:
        return None, (str(failure), failure.kind, failure.detail, failure.place)
    except BaseException as error:
        cause, detail, place = describe(error)
        return None, (cause, "error", detail, place)


def _work(calls: UserCalls, listener: socket.socket) -> None:
    while True:
        with listener.accept()[0] as connection, connection.makefile("rb") as requests:
            # Any user of the machine can connect to an abstract address.
            _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user == os.geteuid():
                connection.setblocking(True)  # whatever default timeout the user's code has set
                connection.sendall(json.dumps(_reply(calls, pickle.load(requests))).encode() + b"\n")


def _files_being_read() -> dict[int, int]:
    """The position of each that the user's modules hold open."""
    positions = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own
            reads = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if reads and stat.S_ISREG(os.fstat(descriptor).st_mode):
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def _reopen(positions: dict[int, int]) -> None:
    """Forks share a file's position, so one episode's seek would move another's read."""
    for descriptor, position in positions.items():
        own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        os.lseek(own, position, os.SEEK_SET)
        os.dup2(own, descriptor, inheritable=False)
        os.close(own)


def _serve(control: socket.socket) -> None:
    requests = control.makefile("rb")
    config = pickle.load(requests)
    try:
        calls = UserCalls(config)
        control.sendall(pickle.dumps(episode_digests(config.rollout)))
    except UserError as error:
        return control.sendall(pickle.dumps(error))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so the kernel reaps them
    signal.signal(INTERRUPT, signal.SIG_IGN)
    positions = _files_being_read()
    gc.freeze()  # or a worker's collector would touch, and so copy, every page
    for address in requests:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.setblocking(True)
            listener.bind(address.rstrip())
            listener.listen()
            try:
                pid = os.fork()
            except OSError as error:
                pid = -(error.errno or 1)
            if not pid:
                try:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    requests.close()
                    control.close()
                    _reopen(positions)
                    _work(calls, listener)
                finally:
                    os._exit(0)
        control.sendall(str(pid).encode())


if __name__ == "__main__":
    _serve(socket.socket(fileno=inherited_socket()))
