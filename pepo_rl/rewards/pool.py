"""Grades responses in worker processes that can be killed and replaced."""

import contextlib
import dataclasses
import math
import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from pepo_rl.allowance import count_cores, main_memory
from pepo_rl.errors import RunError, UserError
from pepo_rl.records import Prompt, Verdict
from pepo_rl.rewards.child import Child, describe_exit
from pepo_rl.rewards.clock import TICK, Clock
from pepo_rl.rewards.settings import BUILT_IN, RewardConfig

_LOAD_SECONDS = 600  # a custom reward may load a model of its own
_MOST_DEFAULT_WORKERS = 32
_WORKER_BYTES = 128 << 20


class RewardPool:
    """`specs` are the rewards that prompts may name besides the config's, so that they are checked now."""

    def __init__(self, config: RewardConfig, specs: Iterable[str] = ()) -> None:
        config.check()
        self._config = config
        self._specs = list(dict.fromkeys([config.spec, *specs]))
        self._jobs: queue.SimpleQueue[tuple[Future[Verdict], str, Prompt, str] | None] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._lock = threading.Lock()
        count = config.workers or min(count_cores(), _MOST_DEFAULT_WORKERS)
        if config.workers and config.workers > (most := main_memory() // _WORKER_BYTES):
            raise UserError(
                f"reward.workers must be at most {most} here, not {config.workers}: "
                f"each needs about {_WORKER_BYTES >> 20} MiB of memory"
            )
        self._digests: dict[str, str] = {}
        workers = [_Worker(config, self._closing, self._digests) for _ in range(count)]
        _load(workers[0], self._specs)
        self._threads = [
            threading.Thread(target=self._serve, args=[worker], name="reward", daemon=True)
            for worker in workers
        ]
        for thread in self._threads:
            thread.start()

    def check(self, specs: Iterable[str]) -> None:
        """Further rewards that prompts turn out to name."""
        worker = _Worker(self._config, self._closing, self._digests)
        _load(worker, set(specs) - set(self._specs))
        worker.stop()

    def submit(self, prompt: Prompt, response: str, truncated: bool) -> Future[Verdict]:
        """Never blocks. A verifier's failure is a verdict too; a closed pool or an edited reward raises."""
        future: Future[Verdict] = Future()
        spec = prompt.reward or self._config.spec
        with self._lock:
            if self._closing.is_set():
                raise RuntimeError("the reward pool is closed")
            if truncated and spec in BUILT_IN and not self._config.score_truncated:
                future.set_result(Verdict(0.0, "truncated"))
            else:
                self._jobs.put((future, spec, prompt, response))
        return future

    def close(self) -> None:
        """Cancels what is not yet graded, and ends every worker."""
        with self._lock:
            self._closing.set()
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serve(self, worker: "_Worker") -> None:
        with contextlib.suppress(Exception):  # a failure comes again, as the verdict of the first job
            for spec in self._specs:
                worker.load(spec)
        while job := self._jobs.get():
            future, spec, prompt, response = job
            if self._closing.is_set():
                future.cancel()
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(_twice(partial(worker.grade, spec, prompt, response)))
            except (CancelledError, RunError) as error:
                future.set_exception(error)
            except TimeoutError as error:
                future.set_result(Verdict(0.0, "timeout", f"{error} (reward.timeout)"))
            except Exception as error:
                future.set_result(Verdict(0.0, "error", f"{type(error).__name__}: {error}"))
        worker.stop()


def _load(worker: "_Worker", specs: Iterable[str]) -> None:
    try:
        for spec in specs:
            if spec != "math":  # nothing about math can be the user's mistake, so nobody waits for it
                _twice(partial(worker.load, spec))
    except BaseException as error:
        worker.stop()
        if isinstance(error, TimeoutError | ChildProcessError):
            raise UserError(f"loading the reward {spec} failed: {error}") from None
        raise


def _twice(request: Callable[[], Any]) -> Any:
    """A process that is killed from outside must not cost a response its reward."""
    try:
        return request()
    except ChildProcessError:
        return request()


class _Worker:
    """One process, given one request at a time, so that no reply can be taken for another's."""

    def __init__(self, config: RewardConfig, closing: threading.Event, digests: dict[str, str]) -> None:
        self._config = config
        self._digests = digests  # of each reward's source, as the pool's first worker loaded it
        self._closing = closing
        self._folder = Path.cwd()  # a replacement must find the same file.py
        self._running: tuple[Child, Connection] | None = None
        self._loaded: set[str] = set()

    def load(self, spec: str) -> None:
        if spec in self._loaded:
            return
        digest = self._ask(("load", spec, dataclasses.asdict(self._config)), _LOAD_SECONDS)
        if isinstance(digest, UserError):
            raise digest
        if self._digests.setdefault(spec, digest) != digest:
            self.stop()
            raise RunError(
                f"the reward {spec} was edited while in use, so a replaced worker would score differently; "
                "restore its file and those that it imports, or start again with the new ones"
            )
        self._loaded.add(spec)

    def grade(self, spec: str, prompt: Prompt, response: str) -> Verdict:
        if self._running and self._running[0].process.poll() is not None:
            self.stop()  # it died while idle, which is no fault of this response
        self.load(spec)
        problem = prompt.problem
        if spec == "math":
            problem = dataclasses.replace(problem, columns={})
        request = ("grade", spec, response, problem, prompt.opens_reasoning)
        return Verdict(*self._ask(request, self._config.seconds_for(spec)))

    def stop(self) -> None:
        if self._running:
            child, connection = self._running
            self._running, self._loaded = None, set()
            child.kill()
            connection.close()

    def _ask(self, request: tuple[Any, ...], seconds: float) -> Any:
        child, connection = self._running = self._running or self._start()
        clock = Clock(child.process.pid)
        try:
            connection.send(request)
            while not connection.poll(TICK):
                if self._closing.is_set():
                    raise CancelledError
                if child.process.poll() is not None:  # a process that it forked may hold the socket open
                    raise EOFError
                if seconds < math.inf and clock.read() > seconds:
                    raise TimeoutError(f"no result within {seconds:g} s")
            return connection.recv()
        except (EOFError, ConnectionError):
            self.stop()
            code = child.process.returncode
            raise ChildProcessError(f"the reward's process ended with {describe_exit(code)}") from None
        except BaseException:
            self.stop()
            raise

    def _start(self) -> tuple[Child, Connection]:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(True)  # whatever default timeout another library has set
            theirs.setblocking(True)
            child = Child(
                [sys.executable, "-P", "-u", "-m", "pepo_rl.rewards.worker", str(theirs.fileno())],
                [theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # a custom reward's print() stays out of the command's own output
                cwd=self._folder,
                env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
            return child, Connection(ours.detach())
