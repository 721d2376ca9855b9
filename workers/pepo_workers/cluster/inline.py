"""Workers in the driver's own process, with no Ray."""

import logging
import os
import sys
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pepo_rl.errors import RunError, UserError
from pepo_workers.cluster.environment import (
    environment,
    keep_freed_memory,
    redirect_output,
    scratch_folder,
    worker_environment,
)
from pepo_workers.cluster.workers import Role, Worker, WorkerHost, WorkerLost
from pepo_workers.planning.placement import Placement

_LOGGERS = {"engine": "vllm", "learner": "DeepSpeed"}


class InlineWorker(Worker[Any]):
    def __init__(self, role: Role, stack: ExitStack) -> None:
        self.role, self._stack, self.host = role, stack, WorkerHost(role)

    def send(self, method: str, *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        if method == "start":  # a failure is raised here, as starting the next worker would only delay it
            self._start(*args)
            future.set_result(None)
            return future
        try:
            future.set_result(self.host.run(method, *args))
        except WorkerLost as loss:  # it runs in the driver, so it cannot be replaced
            future.set_exception(RunError(str(loss)))
        except (UserError, RunError) as error:
            future.set_exception(error)
        return future

    def kill(self) -> None:
        """Does nothing, as the worker runs in the driver's own process."""

    def _start(self, spec: Any) -> None:
        """Only start-up and the libraries' loggers are redirected, so a breakpoint keeps its terminal."""
        with _output_to(self.role.log_file):
            self.host.run("start", spec)
        handler = logging.FileHandler(self.role.log_file)
        logging.getLogger(_LOGGERS[self.role.kind]).handlers = [handler]
        self._stack.callback(handler.close)
        self._stack.callback(self.host.run, "close")


class InlineCluster:
    in_process = True

    def __init__(self, scratch: Path, stack: ExitStack) -> None:
        self._scratch, self._stack = scratch, stack

    def worker(self, role: Role) -> InlineWorker:
        return InlineWorker(role, self._stack)

    def store(self) -> str:
        return str(self._scratch / uuid.uuid4().hex)


@contextmanager
def inline_cluster(placement: Placement) -> Iterator[InlineCluster]:
    if placement.device == "cpu":
        keep_freed_memory()
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        stack.enter_context(environment(worker_environment(placement.device, scratch)))
        yield InlineCluster(scratch, stack)


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    sys.stdout.flush()
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    redirect_output(path)
    try:
        yield
    finally:
        sys.stdout.flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
