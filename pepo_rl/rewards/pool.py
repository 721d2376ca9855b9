"""Grades responses in worker processes that can be killed and replaced."""

import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Self

from pepo_rl.data.questions import has_tests, with_code_names
from pepo_rl.errors import UserError
from pepo_rl.records import Prompt, Response, Verdict
from pepo_rl.rewards.parts import combined
from pepo_rl.rewards.process import RewardProcess, twice
from pepo_rl.rewards.requests import Call, Loaded
from pepo_rl.rewards.serving import Job, Jobs, serve, serve_async
from pepo_rl.rewards.settings import BUILT_IN, VERIFIERS, Part, RewardConfig, function_name, parts_of
from pepo_rl.system.futures import after
from pepo_rl.system.resources import count_cores, main_memory

_MOST_DEFAULT_WORKERS = 32
_WORKER_BYTES = 128 << 20


class RewardPool:
    """`specs` are the rewards that prompts may name besides the config's, so that they are checked now."""

    def __init__(self, config: RewardConfig, specs: Iterable[str] = (), steps: int | None = None) -> None:
        config.check()
        self._config, self._parts = config, config.parts
        self._closing, self._lock = threading.Event(), threading.Lock()
        count = config.workers or min(count_cores(), _MOST_DEFAULT_WORKERS)
        if config.workers and config.workers > (most := main_memory() // _WORKER_BYTES):
            raise UserError(
                f"reward.workers must be at most {most} here, not {config.workers}: "
                f"each needs about {_WORKER_BYTES >> 20} MiB of memory"
            )
        self._known = {"math": Loaded("math")}  # nothing about math can be the user's mistake
        self._process = partial(RewardProcess, config, steps, self._closing, self._known)
        self._jobs: Jobs = queue.SimpleQueue()
        self._async_jobs: dict[str, Jobs] = {}  # each async reward has one process of its own
        self._threads: list[tuple[threading.Thread, Jobs]] = []

        first, wanted = self._process(), [*parts_of(config.spec), *specs]
        self._inspect(first, wanted)
        if unused := config.args.keys() - {name for spec in wanted for name in self._known[spec].args}:
            first.stop()
            raise UserError(f"reward.args.{min(unused)}: no part of reward.function has such a parameter")
        plain = [spec for spec in wanted if not self._known[spec].is_async]
        if not plain:
            first.stop()
        for process in (first, *(self._process() for _ in range(count - 1))):
            self._serve(serve, self._jobs, process, plain)

    def check(self, specs: Iterable[str]) -> None:
        """Further rewards that prompts turn out to name."""
        self._inspect(process := self._process(), [part for spec in specs for part in parts_of(spec)])
        process.stop()

    def grade(self, prompt: Prompt, responses: Sequence[Response]) -> Future[list[Verdict]]:
        """A reward that fails gives an `error` verdict. A closed pool or an edited reward raises."""
        parts = [Part(prompt.reward, function_name(prompt.reward))] if prompt.reward else self._parts
        applying = parts
        if sum(part.spec in BUILT_IN for part in parts) > 1:  # math and code each take their own rows
            columns = with_code_names(dict(prompt.problem.columns))
            applying = [part for part in parts if part.spec != ("math" if has_tests(columns) else "code")]
        if parts[0].spec not in self._known:
            self.check([parts[0].spec])
        with self._lock:
            if self._closing.is_set():
                raise RuntimeError("the reward pool is closed")
            futures = [
                future for part in applying for future in self._start(part.spec, parts, prompt, responses)
            ]

        def combine(*results: list[Verdict]) -> list[Verdict]:
            verdicts, count = [verdict for result in results for verdict in result], len(responses)
            given = (dict(zip(applying, verdicts[place::count], strict=True)) for place in range(count))
            return [combined(parts, own, self._config.success) for own in given]

        return after(futures, combine)

    def submit(self, prompt: Prompt, response: str, truncated: bool) -> Future[Verdict]:
        """As `grade`, for one response."""
        return after([self.grade(prompt, [Response(response, truncated)])], lambda verdicts: verdicts[0])

    def close(self) -> None:
        """Cancels what is not yet graded, and ends every worker."""
        with self._lock:
            self._closing.set()
        for _, jobs in self._threads:
            jobs.put(None)
        for thread, _ in self._threads:
            thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _inspect(self, process: RewardProcess, specs: Iterable[str]) -> None:
        try:
            for spec in specs:
                if spec not in self._known:
                    twice(partial(process.load, spec))
        except BaseException as error:
            process.stop()
            if isinstance(error, TimeoutError | ChildProcessError):
                raise UserError(f"loading the reward {spec} failed: {error}") from None
            raise

    def _start(
        self, spec: str, parts: Sequence[Part], prompt: Prompt, responses: Sequence[Response]
    ) -> list[Future[list[Verdict]]]:
        problem, loaded, jobs = prompt.problem, self._known[spec], self._jobs
        if spec == "math":
            problem = replace(problem, columns={})
        if loaded.is_async:
            if spec not in self._async_jobs:
                self._async_jobs[spec] = queue.SimpleQueue()
                self._serve(serve_async, self._async_jobs[spec], self._process(), self._config.concurrency)
            jobs = self._async_jobs[spec]
        if spec == "code" and any(part.spec == "math" for part in parts):
            problem = replace(problem, columns=with_code_names(dict(problem.columns)))
        futures: list[Future[list[Verdict]]] = []
        for given in [responses] if loaded.takes_group else [[replace(r, ids=None)] for r in responses]:
            futures.append(future := Future[list[Verdict]]())
            if spec in VERIFIERS and given[0].truncated and not self._config.score_truncated:
                future.set_result([Verdict(0.0, "truncated")])
            else:
                jobs.put(Job(future, Call(spec, problem, prompt.source, prompt.opens_reasoning, given)))
        return futures

    def _serve(self, server: Callable[..., None], jobs: Jobs, *arguments: Any) -> None:
        thread = threading.Thread(target=server, args=[jobs, *arguments], name="reward", daemon=True)
        self._threads.append((thread, jobs))
        thread.start()
