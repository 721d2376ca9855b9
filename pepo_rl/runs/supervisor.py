"""All that a run does besides training: it evaluates, records, saves, and stops on a signal."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from pepo_rl.errors import Stopped
from pepo_rl.evaluation.evaluator import Evaluator
from pepo_rl.protocols import Pools
from pepo_rl.records import TrainedStep, Usage
from pepo_rl.runs.checkpointer import Checkpointer
from pepo_rl.runs.recorder import Recorder
from pepo_rl.system.signals import Stop

T = TypeVar("T")


@dataclass
class Supervisor:
    steps_done: int
    pools: Pools
    evaluator: Evaluator
    recorder: Recorder
    checkpointer: Checkpointer
    stop: Stop
    cancel_episodes: Callable[[], None]
    _weights_moved: Callable[[], bool] | None = None  # since the last whole step

    def evaluate_if_due(self) -> None:
        with self.stop.at_once():
            evaluations = self.evaluator.if_due(self.steps_done)
            self.pools.usage()  # resets the meters, so the next step counts only its own work
        self.recorder.scores(self.steps_done, evaluations)
        if evaluations:
            self.checkpointer.if_best(self.steps_done)

    def interruptible(self, groups: Iterator[T], until: Callable[[], bool]) -> Iterator[T]:
        """Until the step's first update, a signal cancels the step and saves the one before it."""
        self._weights_moved = until
        return self.stop.between(groups, unless=until)

    def end_step(
        self, trained: TrainedStep, mismatch: float, usage: Usage, seconds: Mapping[str, float]
    ) -> None:
        self.recorder.step(trained, mismatch, usage, seconds)
        self.steps_done = trained.step
        self.checkpointer.if_due(trained.step)
        self._weights_moved = None

    def finish(self) -> None:
        self.recorder.check_trained()

    @contextmanager
    def saving_if_interrupted(self) -> Iterator[None]:
        """After a signal or a failure, saves the last whole step if the learners still hold it."""
        try:
            yield
        except Stopped:
            self.cancel_episodes()
            self.pools.engines.abandon()
            self.checkpointer.save(self.steps_done)
            raise
        except Exception as failure:
            self.cancel_episodes()
            if not (self._weights_moved and self._weights_moved()):
                self.checkpointer.rescue(self.steps_done, failure)
            raise
