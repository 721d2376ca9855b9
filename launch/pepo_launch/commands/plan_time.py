"""The time that `pepo plan` expects of a run."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from pepo_rl.config.schema import Config
from pepo_rl.data.catalogue import CATALOGUE
from pepo_rl.evaluation.evaluator import protocol
from pepo_workers.planning.cost import CostModel, StepTime, Workload


@dataclass(frozen=True)
class RunTime:
    work: Workload
    step: StepTime
    steps: int
    evaluations: int
    evaluation_seconds: float  # of one

    @classmethod
    def estimate(cls, config: Config, cost: CostModel, work: Workload) -> "RunTime":
        sizes = [(size, protocol(name, config)[0]) for name, size in _evaluation_sets(config)]
        problems, responses = sum(size for size, _ in sizes), sum(size * samples for size, samples in sizes)
        steps, every = config.run.steps, config.eval.every
        count = 2 + ((steps - 1) // every if every else 0) if problems else 0
        seconds = cost.generation_seconds(problems, responses / problems, work) if problems else 0.0
        return cls(work, cost.step(work), steps, count, seconds)

    @property
    def hours(self) -> float:
        return (self.steps * self.step.seconds + self.evaluations * self.evaluation_seconds) / 3600

    def fields(self) -> dict[str, Any]:
        stages = {stage: seconds for stage, seconds in asdict(self.step).items() if stage != "seconds"}
        return {
            "step_seconds": self.step.seconds,
            "run_hours": self.hours,
            "stage_seconds": stages,
            "evaluation_seconds": self.evaluation_seconds,
            "engine_idle": self.step.engine_idle,
            "learner_idle": self.step.learner_idle,
        }

    def lines(self) -> Iterator[str]:
        step, work = self.step, self.work
        yield (
            f"for responses of {work.mean_tokens:,.0f} tokens on average (--mean-tokens), "
            f"with {work.trained_share:.0%} of tokens trained (--trained-share)"
        )
        if work.turns > 1:
            yield f"in episodes of {work.turns:g} turns; the tools' own time comes on top"
        yield (
            f"a step: {_seconds(step.seconds)}; generating {_seconds(step.generate)}, "
            f"training {_seconds(step.train)}, sync {_seconds(step.sync)}, driver {_seconds(step.driver)}"
        )
        yield f"idle: the engines for {step.engine_idle:.0%} of it, the learners for {step.learner_idle:.0%}"
        evaluations = f" and {self.evaluations:,} evaluations of {_seconds(self.evaluation_seconds)}"
        yield (
            f"the run: {self.hours:,.{1 if self.hours >= 1 else 2}f} hours for {self.steps:,} steps"
            f"{evaluations * bool(self.evaluations)}, without its start and its checkpoints"
        )


def _evaluation_sets(config: Config) -> Iterator[tuple[str, int]]:
    """Names and sizes. No data is read, so a set that is not built in is taken to be a holdout's size."""
    data = config.data
    paths = ["holdout"] if data.eval == "auto" else [source.path for source in data.sources("eval")]
    for path in paths:
        size = (CATALOGUE[path].eval_problems if path in CATALOGUE else None) or data.holdout
        yield path, min(size, data.eval_limit or size)


def _seconds(value: float) -> str:
    return f"{value:,.{0 if value >= 10 else 1}f} s"
