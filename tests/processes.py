"""Real engines and learners in child processes, which tests reuse because importing them is slow."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from pepo_workers.cluster.environment import worker_environment
from pepo_workers.cluster.workers import Role, Shell

_shell = None


def _prepare(role, variables):
    global _shell
    os.environ.update(variables)
    _shell = Shell(role)


def _run(method, *args):
    return method(_shell.target, *args) if callable(method) else _shell.run(method, *args)


class ProcessWorker:
    """Its `call` also takes a function, which is given the worker's object."""

    def __init__(self, kind, index, folder, **variables):
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
        variables = worker_environment(device, "/tmp") | variables
        if device == "cuda":
            variables["CUDA_VISIBLE_DEVICES"] = str(index)
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, _prepare, (Role(kind, index, folder), variables))

    def call(self, method, *args):
        return self._pool.submit(_run, method, *args)

    def __getattr__(self, method):
        return lambda *args: self.call(method, *args).result()

    def end(self):
        for process in self._pool._processes.values():
            process.kill()
        self._pool.shutdown(cancel_futures=True)
