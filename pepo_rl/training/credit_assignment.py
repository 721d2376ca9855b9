"""Gives graded groups their advantages and their token credit."""

from collections.abc import Sequence

import numpy as np

from pepo_rl.algorithm.advantage import GROUP_ADVANTAGES, with_teacher
from pepo_rl.algorithm.rules import CreditRule
from pepo_rl.config.schema import Config
from pepo_rl.protocols import Learners
from pepo_rl.records import CreditedGroup, Floats, Group, Rollout
from pepo_rl.training.scoring import rollout_logprobs
from pepo_rl.training.single_stream import SingleStream


class CreditAssigner:
    def __init__(
        self, config: Config, rule: CreditRule, learners: Learners, single_stream: SingleStream | None
    ) -> None:
        self._config, self._rule, self._learners, self._single_stream = config, rule, learners, single_stream
        self.needs_batch = rule.needs_batch or single_stream is not None

    def __call__(self, groups: Sequence[Group]) -> list[CreditedGroup]:
        stream = self._single_stream
        groups = stream.judged(groups) if stream else groups
        advantages = list(stream.visit(groups)[:, None]) if stream else list(map(self._advantages, groups))
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        references = self._references(groups) if self._rule.needs_reference else None
        values, logged = self._rule.with_logged(rollouts, np.concatenate(advantages).tolist(), references)
        weight = self._config.teacher.weight
        credit = (with_teacher(own, rollout, weight) for own, rollout in zip(values, rollouts, strict=True))
        return [
            CreditedGroup(
                **vars(group),
                advantages=own,
                token_advantages=tuple(next(credit) for _ in own),
                logged=logged if group is groups[0] else (),
            )
            for group, own in zip(groups, advantages, strict=True)
        ]

    def _advantages(self, group: Group) -> Floats:
        scored = np.array([rollout.status != "unscored" for rollout in group.rollouts])
        rewards, advantages = np.array([rollout.reward for rollout in group.rollouts]), np.zeros(len(scored))
        if scored.any():
            advantages[scored] = GROUP_ADVANTAGES[self._config.advantage.name](rewards[scored])
        return advantages

    def _references(self, groups: Sequence[Group]) -> dict[Rollout, Floats]:
        return rollout_logprobs(self._learners, [g.rollouts for g in groups], self._config, "reference")
