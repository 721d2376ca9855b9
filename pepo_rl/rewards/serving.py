"""The threads that hand queued calls to a grading process: one at a time, or many for an async reward."""

import contextlib
import queue
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import NamedTuple, TypeAlias

from pepo_rl.errors import RunError
from pepo_rl.records import Verdict
from pepo_rl.rewards.process import RewardProcess, twice
from pepo_rl.rewards.requests import Call

_GRACE_SECONDS = 2  # for an async reward's own loop to report a time-out


class Job(NamedTuple):
    future: Future[list[Verdict]]
    call: Call

    def fail(self, error: Exception) -> None:
        """A reward's failure becomes an `error` verdict. A closed pool or an edited reward raises."""
        if isinstance(error, CancelledError | RunError):
            self.future.set_exception(error)
        else:
            self.future.set_result(self.call.failed(error))


Jobs: TypeAlias = "queue.SimpleQueue[Job | None]"  # None ends a thread


def serve(jobs: Jobs, process: RewardProcess, specs: Iterable[str]) -> None:
    with contextlib.suppress(Exception):  # a failure comes again, as the verdict of the first job
        for spec in specs:
            process.load(spec)
    while job := jobs.get():
        try:
            job.future.set_result(twice(partial(process.grade, job.call)))
        except Exception as error:
            job.fail(error)
    process.stop()


def serve_async(jobs: Jobs, process: RewardProcess, concurrency: int) -> None:
    flying: dict[int, Job] = {}

    def has_next() -> bool:
        return len(flying) < concurrency and not jobs.empty()

    while True:
        try:
            if flying and not has_next():
                _land(process, flying, has_next)
            elif job := jobs.get():
                _start(process, flying, job)
            else:
                break
        except Exception:  # the process crashed or its loop is blocked, and any call may be the cause
            for suspect in list(flying.values()):
                _alone(process, suspect)
            flying.clear()
    for job in flying.values():
        job.fail(CancelledError())
    process.stop()


def _start(process: RewardProcess, flying: dict[int, Job], job: Job) -> None:
    flying[id(job)] = job
    process.load(job.call.spec)
    process.send("start", id(job), job.call)


def _land(process: RewardProcess, flying: dict[int, Job], unless: Callable[[], bool] | None = None) -> None:
    seconds = max(process.seconds_for(job.call) for job in flying.values())
    if reply := process.receive(seconds + _GRACE_SECONDS, unless):
        key, verdicts = reply
        flying.pop(key).future.set_result(verdicts)


def _alone(process: RewardProcess, job: Job) -> None:
    flying: dict[int, Job] = {}
    try:
        _start(process, flying, job)
        _land(process, flying)
    except TimeoutError:
        job.future.set_result(job.call.timed_out(process.seconds_for(job.call)))
    except Exception as error:
        job.fail(error)
