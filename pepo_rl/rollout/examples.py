"""Supervised examples as groups, which take the place of sampled ones."""

from collections.abc import Iterator

import numpy as np

from pepo_rl.config.schema import Config
from pepo_rl.records import NO_REWARD, Episode, Group, Prompt, Rollout
from pepo_rl.rollout.sampler import Draw, update_of
from pepo_rl.system.timer import StepTimer


class Examples:
    def __init__(self, config: Config, draw: Draw, timer: StepTimer) -> None:
        self._config, self._draw, self._timer = config, draw, timer

    def groups(self, step: int) -> Iterator[list[Group]]:
        config = self._config
        with self._timer.span("pack"):
            prompts = self._draw(step, config.rollout.prompts_per_step, 0)
        assert all(prompt.demonstrations for prompt in prompts), "rows that are too long were left out"
        yield [Group(own, at, update_of(at, config), as_rollouts(own, at)) for at, own in enumerate(prompts)]


def as_rollouts(prompt: Prompt, group: int) -> tuple[Rollout, ...]:
    """One for each of the example's sequences. No engine sampled them, so its numbers are 0."""
    return tuple(
        Rollout(
            response_ids=own.ids[own.trained],
            logprobs=(zeros := np.zeros(own.trained.sum(), np.float32)),
            entropies=zeros,
            finish_reason="stop",
            policy_version=-1,
            prompt_ids=own.prompt_ids,
            problem_id=prompt.problem.id,
            source=prompt.source,
            group=group,
            sample=sample,
            response="",
            status=NO_REWARD,
            score=0.0,
            reward=0.0,
            episode=None if own.trained.all() else Episode(own.ids, own.trained),
        )
        for sample, own in enumerate(prompt.demonstrations)
    )
