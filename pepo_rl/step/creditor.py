"""Gives graded groups their advantages and their token credit."""

from collections.abc import Sequence

import numpy as np

from pepo_rl.algorithm.advantage import GROUP_ADVANTAGES
from pepo_rl.algorithm.rules import CreditRule
from pepo_rl.config import Config
from pepo_rl.records import CreditedGroup, Floats, Group
from pepo_rl.step.single_stream import SingleStream


class Creditor:
    def __init__(self, config: Config, rule: CreditRule, single_stream: SingleStream | None) -> None:
        self._config, self._rule, self._single_stream = config, rule, single_stream
        self.needs_batch = rule.needs_batch or single_stream is not None

    def __call__(self, groups: Sequence[Group]) -> list[CreditedGroup]:
        advantages = self._advantages(groups)
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        credit = iter(self._rule(rollouts, np.concatenate(advantages).tolist()))
        return [
            CreditedGroup(**vars(group), advantages=a, token_advantages=tuple(next(credit) for _ in a))
            for group, a in zip(groups, advantages, strict=True)
        ]

    def _advantages(self, groups: Sequence[Group]) -> list[Floats]:
        if self._single_stream:
            return list(self._single_stream.visit(groups)[:, None])
        advantage = GROUP_ADVANTAGES[self._config.advantage.name]
        return [advantage(np.array([rollout.reward for rollout in group.rollouts])) for group in groups]
