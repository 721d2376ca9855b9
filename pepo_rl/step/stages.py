"""The stages that the loop calls."""

from collections.abc import Callable
from dataclasses import dataclass

from pepo_rl.step.credit_assignment import CreditAssigner
from pepo_rl.step.sampler import Sampler
from pepo_rl.step.timer import StepTimer
from pepo_rl.step.updates import Updates


@dataclass(frozen=True)
class Stages:
    sampler: Sampler
    assign_credit: CreditAssigner
    updates: Callable[[int], Updates]  # of that step
    timer: StepTimer
