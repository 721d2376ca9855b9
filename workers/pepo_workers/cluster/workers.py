"""A worker is a plain object somewhere, whose methods answer with futures."""

import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from pepo_rl.errors import RunError, UserError
from pepo_rl.system.startup import quick_imports
from pepo_workers.specs import GAVE_UP, EngineSpec, LearnerSpec

P = ParamSpec("P")
T = TypeVar("T")
Held = TypeVar("Held", covariant=True)  # the class of a worker's object

_CLASSES = {
    "engine": "pepo_workers.engines.runner:EngineRunner",
    "learner": "pepo_workers.learner.learner:Learner",
}
_MEMORY_ADVICE = {
    "engine": "lower rollout.max_sequences or rollout.gpu_memory",
    "learner": "lower learner.max_tokens_per_micro_batch, or set learner.activation_checkpointing=true",
}
_OUT_OF_MEMORY = ("out of memory", "memoryerror", "allocate memory", "free memory", "cache memory")
GRACE_SECONDS = 20


class WorkerLost(RunError):
    """A worker died, hung or raised, and a replacement may succeed."""

    gone = False  # its process has ended, so this is a cause and not a peer's symptom


class EngineLost(WorkerLost):
    pass


class LearnerLost(WorkerLost):
    pass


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

    def lost(self, cause: str, *, gone: bool) -> WorkerLost:
        loss = (EngineLost if self.kind == "engine" else LearnerLost)(self._failure(cause))
        loss.gone = gone
        return loss

    def killed(self) -> RunError:
        # The kernel ends a process that takes too much with no message of any kind.
        return self._gave_up() or self.lost(
            f"its process ended or froze; if it ran short of memory, {_MEMORY_ADVICE[self.kind]}", gone=True
        )

    def failed(self, cause: str, *, starting: bool) -> RunError:
        """The error for this failure. Running out of memory or failing to start is not retried."""
        if any(words in cause.lower() for words in _OUT_OF_MEMORY):
            return RunError(self._failure(cause, f"; {_MEMORY_ADVICE[self.kind]}"))
        if starting:
            return self._gave_up() or RunError(self._failure(cause))
        return self.lost(cause, gone=False)

    def _gave_up(self) -> RunError | None:
        """The cause that this worker's latest process, or a child of it, logged as it ended itself."""
        with suppress(OSError):
            latest = self.log_file.read_text(errors="replace").rpartition(f"{self}: process ")[2]
            if cause := latest.partition(GAVE_UP)[2]:
                return RunError(self._failure(cause.partition("\n")[0]))
        return None

    def _failure(self, cause: str, advice: str = "") -> str:
        lines = cause.partition("Exception raised from")[0].strip().splitlines()
        cause = " ".join(lines[: 8 if "NCCL" in cause else 1]).rstrip(".")  # its remedy is on a later line
        return f"{self} failed: {cause}{advice}. Its log is {self.log_file}"


class Worker(ABC, Generic[Held]):
    """A future fails only with a UserError or a RunError."""

    role: Role

    def start(self, spec: EngineSpec | LearnerSpec) -> Future[None]:
        return self.send("start", spec)

    def node(self) -> Future[str]:
        """Workers with the same one can map each other's memory."""
        return self.send("node")

    def call(self, method: Callable[Concatenate[Held, P], T], *args: P.args, **named: P.kwargs) -> Future[T]:
        """As in `worker.call(Learner.apply, 64)`, which mypy checks. Only the method's name travels."""
        assert not named
        return self.send(method.__name__, *args)

    @abstractmethod
    def send(self, method: str, *args: Any) -> Future[Any]:
        """Has the worker's host run it."""

    @abstractmethod
    def kill(self) -> None: ...


class Cluster(Protocol):
    in_process: bool

    def worker(self, role: Role) -> Worker[Any]: ...

    def store(self) -> str:
        """A fresh address at which a process group can meet."""


class WorkerHost:
    """Holds a worker's object in whichever process it lives in, and turns its failures into one message."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self.target: Any = None
        self.node_id = ""

    def start(self, spec: EngineSpec | LearnerSpec) -> None:
        with quick_imports():
            make = resolve_name(_CLASSES[self._role.kind])
            from pepo_workers.allocator import use_expandable_segments  # it loads torch
        if spec.device == "cuda":
            use_expandable_segments()
        self.target = make(spec)

    def node(self) -> str:
        return self.node_id

    def run(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self if method in ("start", "node") else self.target, method)(*args)
        except (UserError, RunError):
            raise
        except Exception as error:
            with self._role.log_file.open("a") as log:
                traceback.print_exc(file=log)
            cause = f"{type(error).__name__}: {error}"
            if any(words in cause for words in ("No space left", "quota exceeded")):
                raise RunError(f"writing to the run folder failed: {error}") from error
            raise self._role.failed(cause, starting=method == "start") from error


def results(futures: Sequence[Future[T]]) -> list[T]:
    """Raises soon after the first failure: the others may be stuck in a collective with it."""
    _, waiting = wait(futures, return_when=FIRST_EXCEPTION)
    # A dead worker's peers may report their errors first, so wait a little for the real cause.
    deadline = time.monotonic() + GRACE_SECONDS
    while errors := [error for future in futures if future.done() and (error := future.exception())]:
        causes = [error for error in errors if not isinstance(error, WorkerLost) or error.gone]
        if causes or not waiting or time.monotonic() >= deadline:
            raise (causes or errors)[0]
        _, waiting = wait(waiting, deadline - time.monotonic(), FIRST_COMPLETED)
    return [future.result() for future in futures]
