"""Real workers in processes of their own, for a machine that has no Ray."""

import itertools
import multiprocessing
import os
import threading
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pepo_workers.cluster.environment import redirect_output, scratch_folder, worker_environment
from pepo_workers.cluster.workers import Role, Worker, WorkerHost


class ProcessWorker(Worker[Any]):
    def __init__(self, role: Role, variables: Mapping[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self.role, (self._pipe, theirs) = role, context.Pipe()
        self._process = context.Process(target=_serve, args=(role, variables, theirs))
        self._process.start()
        theirs.close()
        self._lock, self._numbers, self._ended = threading.Lock(), itertools.count(), False
        self._calls: dict[int, Future[Any]] = {}
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, method: str, *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock, suppress(OSError):  # the listener then fails the call
            if self._ended:
                future.set_exception(self.role.killed())
            else:
                self._calls[number := next(self._numbers)] = future
                self._pipe.send((number, method, args))
        return future

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, error, result = self._pipe.recv()
                future = self._calls.pop(number)
                future.set_exception(error) if error else future.set_result(result)
        with self._lock:
            self._ended = True
        for future in self._calls.values():
            future.set_exception(self.role.killed())


def _serve(role: Role, variables: Mapping[str, str], pipe: Connection) -> None:
    os.environ.update(variables)
    redirect_output(role.log_file)
    host, lock = WorkerHost(role), threading.Lock()
    threads = ThreadPoolExecutor(2 if role.kind == "engine" else 1)  # as a Ray actor has

    def answer(number: int, method: str, args: tuple[Any, ...]) -> None:
        try:
            reply = number, None, host.run(method, *args)
        except Exception as error:
            reply = number, error, None
        with lock:
            pipe.send(reply)

    with suppress(EOFError):
        while True:
            threads.submit(answer, *pipe.recv())
    os._exit(0)  # the driver is gone, and a thread may be stuck in a collective


class ProcessCluster:
    in_process = False

    def __init__(self, scratch: Path, variables: Mapping[str, str]) -> None:
        self._scratch, self._variables = scratch, variables
        self.workers: list[ProcessWorker] = []

    def worker(self, role: Role) -> ProcessWorker:
        self.workers.append(ProcessWorker(role, self._variables))
        return self.workers[-1]

    def store(self) -> str:
        return str(self._scratch / uuid.uuid4().hex)


@contextmanager
def process_cluster(device: str) -> Iterator[ProcessCluster]:
    """On a GPU, every worker has the first."""
    with scratch_folder() as scratch:
        cluster = ProcessCluster(scratch, worker_environment(device, scratch))
        try:
            yield cluster
        finally:
            for worker in cluster.workers:
                worker.kill()
