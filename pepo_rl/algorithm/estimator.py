"""Gives built-in and users' advantages one calling convention, and checks what they return."""

import copy

import numpy as np

from pepo_rl.algorithm.advantage import GROUP_ADVANTAGES
from pepo_rl.config.schema import AdvantageConfig
from pepo_rl.errors import UserError
from pepo_rl.records import Floats, Group
from pepo_rl.user_code.function import UserFunction

_INPUTS = ("rollouts", "problem")


class Estimator:
    """Called with a group, it returns A for each rollout. One with no score is left out, and gets 0."""

    def __init__(self, config: AdvantageConfig) -> None:
        self._name, self._args, spec = config.name, config.args, config.function
        self.function = function = UserFunction.load(spec, "advantage.function") if spec else None
        self._needs = [name for name in _INPUTS if function and name in function.parameters]
        if function and (cause := function.refusal(None, **self._args | dict.fromkeys(self._needs))):
            raise UserError(
                f"advantage.function {spec} is given the rewards first, and then only {', '.join(_INPUTS)} "
                f"and advantage.args: {cause}"
            )

    def __call__(self, group: Group) -> Floats:
        scored = [rollout for rollout in group.rollouts if rollout.status != "unscored"]
        rewards, advantages = np.array([rollout.reward for rollout in scored]), np.zeros(len(group.rollouts))
        if not scored:
            return advantages
        if self.function:
            offered = {"rollouts": scored, "problem": group.prompt.problem}
            named = copy.deepcopy({name: offered[name] for name in self._needs})  # which it may edit in place
            with self.function.reporting("the advantage"):
                values = np.asarray(self.function(rewards, **self._args | named), float)
            if values.shape != rewards.shape or not np.isfinite(values).all():
                raise UserError(
                    f"the advantage {self.function.spec} returned {values.tolist()!s:.100} for problem "
                    f"{group.prompt.problem.id}, not one finite number for each of {len(scored)} responses"
                )
        else:
            values = GROUP_ADVANTAGES[self._name](rewards)
        advantages[[rollout in scored for rollout in group.rollouts]] = values
        return advantages
