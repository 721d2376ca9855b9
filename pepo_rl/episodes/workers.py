"""The processes that run tools and environments, as the driver sees them.

One server imports the user's code, and forks a worker for each call or episode under way. So one that is
slow, holds the interpreter's lock or crashes affects no other, and can be killed alone.
"""

import asyncio
import json
import pickle
import resource
import socket
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import psutil

from pepo_rl.config import Config
from pepo_rl.episodes.tools import episode_digests
from pepo_rl.errors import RunError, UserError
from pepo_rl.records import Status
from pepo_rl.system.child import Child, start_module
from pepo_rl.system.futures import event_loop

_MOST_AT_ONCE = 1024  # tools, and as many environments
_LONGEST_REPLY = 1 << 24  # bytes


class CallFailed(Exception):
    def __init__(self, cause: str, status: Status = "error") -> None:
        super().__init__(cause)
        self.status = status


class Worker:
    def __init__(
        self, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: float
    ) -> None:
        self._process, self._seconds = psutil.Process(pid), seconds
        self._reader, self._writer = reader, writer

    @property
    def alive(self) -> bool:
        return not (self._writer.is_closing() or self._reader.at_eof())

    async def call(self, *request: Any) -> Any:
        self._writer.write(pickle.dumps(request))
        try:
            failure, value = json.loads(await asyncio.wait_for(self._reader.readline(), self._seconds))
        except TimeoutError:
            self.kill()
            raise CallFailed(f"no result within {self._seconds:g} s", "timeout") from None
        except (ValueError, ConnectionError):
            self.kill()
            raise CallFailed("its process ended") from None
        if failure:
            raise CallFailed(failure)
        return value

    def kill(self) -> None:
        self._writer.close()
        with suppress(psutil.Error):
            for process in (self._process, *self._process.children(recursive=True)):
                process.kill()


class Workers:
    def __init__(self, config: Config) -> None:
        self._config, self._digests = config, episode_digests(config.rollout)
        self._folder = Path.cwd()  # a replacement must find the same file.py
        most = min(_MOST_AT_ONCE, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3)
        # Episodes in lockstep wait for each other, so none may wait for another's environment.
        environments = sys.maxsize if config.run.deterministic else most
        self._room = {"tool": asyncio.Semaphore(most), "environment": asyncio.Semaphore(environments)}
        self._idle: list[Worker] = []
        self._servers: list[Child] = []  # one that died may have left workers that are still in use
        self._lock, self._closed = threading.Lock(), False
        self._control = self._start_server()

    @asynccontextmanager
    async def take(self, purpose: Literal["tool", "environment"]) -> AsyncIterator[Worker]:
        async with self._room[purpose]:
            while self._idle and not self._idle[-1].alive:
                self._idle.pop().kill()
            worker = self._idle.pop() if self._idle else await self._new()
            try:
                yield worker
            except asyncio.CancelledError:
                worker.kill()
                raise
            finally:
                if worker.alive:
                    self._idle.append(worker)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._control.close()
            while self._servers:
                self._servers.pop().kill()
        for worker in self._idle:
            event_loop().call_soon_threadsafe(worker.kill)

    async def _new(self) -> Worker:
        pid, ours = await asyncio.to_thread(self._fork)
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=_LONGEST_REPLY)
        return Worker(pid, reader, writer, self._config.rollout.tool_timeout)

    def _fork(self) -> tuple[int, socket.socket]:
        with self._lock:
            for _ in range(2):
                if self._closed:
                    break
                ours, theirs = socket.socketpair()
                with theirs, suppress(ConnectionError):
                    socket.send_fds(self._control, [b"f"], [theirs.fileno()])
                    if pid := self._control.recv(16):
                        return int(pid), ours
                ours.close()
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
