"""Real engines and learners in child processes, which tests reuse because importing them is slow."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from pepo_workers.cluster.environment import worker_environment
from pepo_workers.cluster.workers import Role, WorkerHost

_shell = None


def _prepare(role, variables):
    global _shell
    os.environ.update(variables)
    _shell = WorkerHost(role)


def _run(method, *args):
    if method == "start":
        _shell.target = None
        gc.collect()
        gc.freeze()  # DeepSpeed collects a dozen times as it starts, and would walk all of torch each time
    return method(_shell.target, *args) if callable(method) else _shell.run(method, *args)


def visible_gpus():
    """Their names for CUDA_VISIBLE_DEVICES, within those that this job was given."""
    from tests.devices import GPUS  # not at the top, as a child must choose its GPU before it looks for any

    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS)))).split(",")[:GPUS]


class ProcessWorker:
    """Its `call` also takes a function, which is given the worker's object."""

    def __init__(self, kind, index, folder, **variables):
        gpus = visible_gpus()
        variables = worker_environment("cuda" if gpus else "cpu", "/tmp") | variables
        if gpus:
            variables["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, _prepare, (Role(kind, index, folder), variables))

    def call(self, method, *args):
        is_its_own = getattr(method, "__module__", "").startswith("pepo_workers")
        return self._pool.submit(_run, method.__name__ if is_its_own else method, *args)

    def __getattr__(self, method):
        return lambda *args: self.call(method, *args).result()

    def end(self):
        for process in self._pool._processes.values():
            process.kill()
        self._pool.shutdown(cancel_futures=True)
