"""The processes that run tools and environments, as the driver sees them.

One server imports the user's code, and forks a worker for each episode. So episodes share no state, and one
that is slow, holds the interpreter's lock or crashes can be killed alone.
"""

import asyncio
import json
import math
import os
import pickle
import resource
import secrets
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any, Literal

import psutil

from pepo_rl.config import Config
from pepo_rl.episodes.failures import CallFailed
from pepo_rl.episodes.tools import episode_digests
from pepo_rl.errors import RunError, UserError
from pepo_rl.system.child import Child, start_module
from pepo_rl.system.process_clock import TICK, ProcessClock, process_tree
from pepo_rl.system.resources import count_cores, main_memory

_MOST_CALLS = 1024
_MOST_WORKERS = 8192
_WORKER_BYTES = 16 << 20  # allowed for each; an idle one takes far less
_FEWEST_PROGRAMS = 4
_GRACE_SECONDS = 1  # for a call to heed its interruption
_LONGEST_REPLY = 1 << 30  # bytes
INTERRUPT = signal.SIGRTMIN  # ends a call that is over its time. Slurm may send the user's two to a whole job


class Worker:
    """It is connected to for each call, so an episode that waits for the model holds no file descriptor."""

    def __init__(self, pid: int, address: bytes, seconds: float, connections: asyncio.Semaphore) -> None:
        self._process, self._address = psutil.Process(pid), address
        self._seconds, self._connections = seconds, connections
        self.pid, self.alive = pid, True

    async def call(self, *request: Any) -> Any:
        async with self._connections:
            try:
                reader, writer = await asyncio.open_unix_connection(self._address, limit=_LONGEST_REPLY)  # type: ignore[arg-type]
                with closing(writer):
                    writer.write(pickle.dumps(request))
                    value, failure = json.loads(await self._in_time(reader))
            except (ValueError, ConnectionError, psutil.Error):
                self.kill()
                raise CallFailed("its process ended") from None
        if failure:
            raise CallFailed(*failure)
        return value

    def kill(self) -> None:
        if self.alive and self._process.is_running():  # else its id may be another's by now
            for pid in list(process_tree(self.pid)):
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
        self.alive = False

    async def _in_time(self, reader: asyncio.StreamReader) -> bytes:
        reply = asyncio.create_task(reader.readline())
        try:
            if await self._arrives(reply, self._seconds):
                return reply.result()
            cause, where = f"no result within {self._seconds:g} s", ""
            self._process.send_signal(INTERRUPT)
            if await self._arrives(reply, _GRACE_SECONDS) and reply.result():
                where = "".join(json.loads(reply.result())[1][2:3])
            else:
                self.kill()
            raise CallFailed(cause, "timeout", f"{cause}\n{where}".strip())
        finally:
            reply.cancel()

    async def _arrives(self, reply: asyncio.Task[bytes], seconds: float) -> bool:
        """Waiting for a core does not count."""
        tick = min(max(seconds / 30, TICK), 1)  # hundreds of calls may be watched at once
        clock = ProcessClock(self.pid, tick=tick)
        while not (await asyncio.wait([reply], timeout=tick))[0]:
            if clock.read() > seconds:
                return reply.done()
        return True


class Workers:
    def __init__(self, config: Config) -> None:
        self._config, self._digests = config, episode_digests(config.rollout)
        self._folder = Path.cwd()  # a replacement must find the same file.py
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._connections = asyncio.Semaphore(min(_MOST_CALLS, descriptors // 3))
        most = min(_MOST_WORKERS, main_memory() // _WORKER_BYTES)
        self._room = {
            # Episodes in lockstep wait for each other, so none may wait for another's worker.
            "episode": asyncio.Semaphore(sys.maxsize if config.run.deterministic else most),
            "python": asyncio.Semaphore(max(count_cores(), _FEWEST_PROGRAMS)),
        }
        self._servers: list[Child] = []  # one that died may have left workers that are still in use
        self._lock, self._closed = threading.Lock(), False
        self._control = self._start_server()

    @asynccontextmanager
    async def take(self, purpose: Literal["episode", "python"]) -> AsyncIterator[Worker]:
        """A new worker, which is ended afterwards."""
        # The sandbox holds a program to the limit itself.
        seconds = math.inf if purpose == "python" else self._config.rollout.tool_timeout
        async with self._room[purpose]:
            worker = await asyncio.to_thread(self._fork, seconds)
            try:
                yield worker
            finally:
                worker.kill()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._control.close()
            while self._servers:
                self._servers.pop().kill()

    def _fork(self, seconds: float) -> Worker:
        with self._lock:
            for _ in range(2):
                if self._closed:
                    break
                address, pid = f"\0pepo-{secrets.token_hex(12)}".encode(), 0
                with suppress(ConnectionError):
                    self._control.sendall(address + b"\n")
                    pid = int(self._control.recv(16) or 0)
                if pid < 0:
                    raise RunError(
                        f"no process could be started for an episode's tools: {os.strerror(-pid)}; raise "
                        "`ulimit -u`, or lower rollout.prompts_per_step"
                    )
                with suppress(psutil.NoSuchProcess):
                    if pid:
                        return Worker(pid, address, seconds, self._connections)
                self._control.close()
                self._control = self._start_server()
        raise RunError("no process could be started for a tool or an environment")

    def _start_server(self) -> socket.socket:
        server, control = start_module("pepo_rl.episodes.server", self._folder)
        try:
            control.sendall(pickle.dumps(self._config))
            with control.makefile("rb") as replies:
                loaded = pickle.load(replies)
        except (EOFError, ConnectionError):
            loaded = UserError("the process that loads rollout.tools and rollout.environment ended")
        except BaseException:
            server.kill()
            raise
        if loaded != self._digests:
            server.kill()
            control.close()
            raise (
                loaded
                if isinstance(loaded, UserError)
                else RunError(
                    "a tool or the environment was edited while in use; restore its file and those that it "
                    "imports, or start again with the new ones"
                )
            )
        self._servers.append(server)
        return control
