"""Gives graded groups their advantages and their token credit."""

import logging
from collections.abc import Sequence

import numpy as np

from pepo_rl.algorithm.advantage import GROUP_ADVANTAGES
from pepo_rl.algorithm.rules import CreditRule
from pepo_rl.config import Config
from pepo_rl.records import CreditedGroup, Floats, Group
from pepo_rl.step.single_stream import SingleStream

log = logging.getLogger(__name__)


class Creditor:
    def __init__(self, config: Config, rule: CreditRule, single_stream: SingleStream | None) -> None:
        self._config, self._rule, self._single_stream = config, rule, single_stream
        self.needs_batch = rule.needs_batch or single_stream is not None
        credit = config.credit
        self._assumes_binary = (
            credit.name == "proximal" and not credit.all_rollouts and credit.success_threshold is None
        )

    def __call__(self, groups: Sequence[Group]) -> list[CreditedGroup]:
        advantages = self._advantages(groups)
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        if self._assumes_binary and (odd := {rollout.score for rollout in rollouts} - {0, 1}):
            self._assumes_binary = False
            log.warning(
                "scores are not all 0 or 1 (one is %g), and PEPO counts any above 0 as a success; "
                "set credit.success_threshold to choose",
                min(odd),
            )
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
