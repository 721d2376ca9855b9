"""Gives graded groups their advantages and their token credit."""

from collections.abc import Sequence

import numpy as np

from pepo_rl.algorithm.advantage import with_teacher
from pepo_rl.algorithm.estimator import Estimator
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
        self._advantages = Estimator(config.advantage)
        self.needs_batch = rule.needs_batch or single_stream is not None

    def __call__(self, groups: Sequence[Group]) -> list[CreditedGroup]:
        stream = self._single_stream
        groups = stream.judged(groups) if stream else groups
        advantages = list(stream.visit(groups)[:, None]) if stream else list(map(self._advantages, groups))
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        references = self._references(groups) if self._rule.needs_reference else None
        problems = {rollout: group.prompt.problem for group in groups for rollout in group.rollouts}
        values, logged = self._rule.with_logged(
            rollouts, np.concatenate(advantages).tolist(), references, problems
        )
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

    def _references(self, groups: Sequence[Group]) -> dict[Rollout, Floats]:
        return rollout_logprobs(self._learners, [g.rollouts for g in groups], self._config, "reference")
