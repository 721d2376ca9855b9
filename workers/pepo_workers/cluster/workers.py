"""A worker is a plain object somewhere, whose methods answer with futures."""

import traceback
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol

from pepo_rl.errors import RunError, UserError

_CLASSES = {
    "engine": "pepo_workers.engines.runner:EngineRunner",
    "learner": "pepo_workers.learner.learner:Learner",
}
_MEMORY_ADVICE = {
    "engine": "lower rollout.max_sequences or rollout.gpu_memory",
    "learner": "lower learner.max_tokens_per_micro_batch, or set learner.activation_checkpointing=true",
}
_GRACE_SECONDS = 3


class WorkerDied(RunError):
    """Its process is gone."""


@dataclass(frozen=True)
class Role:
    kind: str  # engine or learner
    index: int
    logs: Path

    def __str__(self) -> str:
        return f"{self.kind} {self.index}"

    @property
    def log_file(self) -> Path:
        return self.logs / f"{self.kind}-{self.index}.log"

    def failure(self, cause: str) -> str:
        cause = cause.strip().partition("\n")[0].rstrip(".")
        advice = f"; {_MEMORY_ADVICE[self.kind]}" if "memory" in cause.lower() else ""
        return f"{self} failed: {cause}{advice}. Its log is {self.log_file}"


class Worker(Protocol):
    def call(self, method: str, *args: Any) -> Future[Any]:
        """The first call is `start`, with the spec. A future fails only with a UserError or a RunError."""


class Cluster(Protocol):
    in_process: bool
    scratch: Path

    def worker(self, role: Role) -> Worker: ...


class Shell:
    """Holds a worker's object in whichever process it lives in, and turns its failures into one message."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self.target: Any = None

    def run(self, method: str, *args: Any) -> Any:
        try:
            if method == "start":
                self.target = resolve_name(_CLASSES[self._role.kind])(*args)
                return None
            return getattr(self.target, method)(*args)
        except (UserError, RunError):
            raise
        except Exception as error:
            with self._role.log_file.open("a") as log:
                traceback.print_exc(file=log)
            raise RunError(self._role.failure(f"{type(error).__name__}: {error}")) from error


def results(futures: Sequence[Future[Any]]) -> list[Any]:
    """Raises soon after the first failure: the others may be stuck in a collective with it."""
    done, waiting = wait(futures, return_when=FIRST_EXCEPTION)
    if waiting:  # a death breaks its peers' connections, and their errors can arrive before news of it
        done, _ = wait(futures, _GRACE_SECONDS)
    errors = [error for future in futures if future in done and (error := future.exception())]
    if errors:
        raise next((error for error in errors if isinstance(error, WorkerDied)), errors[0])
    return [future.result() for future in futures]
