"""The learners' logprobs of given responses, with no gradient."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pepo_rl.config.schema import Config
from pepo_rl.errors import RunError
from pepo_rl.model.masks import over_episode
from pepo_rl.model.packing import pack
from pepo_rl.protocols import Learners
from pepo_rl.records import Family, Floats, Group, Mask, Rollout, Scorer


def by_prompt(rollouts: Sequence[Rollout]) -> list[list[Rollout]]:
    """A group has one prompt, unless its environment adds to that in each episode."""
    prompts = defaultdict(list)
    for rollout in rollouts:
        prompts[rollout.prompt_ids.tobytes()].append(rollout)
    return list(prompts.values())


def family(rollouts: Sequence[Rollout]) -> Family:
    """Of rollouts with one prompt."""
    masks = tuple(over_episode(rollout.mask, sampled_mask(rollout)) for rollout in rollouts if rollout.mask)
    return Family(rollouts[0].prompt_ids, tuple(rollout.episode_ids for rollout in rollouts), masks)


def sampled_mask(rollout: Rollout) -> Mask:
    """Which of its `episode_ids` the model sampled."""
    return rollout.episode.sampled if rollout.episode else np.ones(len(rollout.response_ids), bool)


def rollout_logprobs(
    learners: Learners, groups: Sequence[Sequence[Rollout]], config: Config, scorer: Scorer = "policy"
) -> dict[Rollout, Floats]:
    """The learners' logprobs of each rollout's sampled tokens. The policy's are within their masks."""
    temperature, tokens = config.learner_temperature, config.learner.max_tokens_per_micro_batch
    groups = [same for group in groups for same in by_prompt(group)]
    logprobs = learner_logprobs(learners, list(map(family, groups)), temperature, tokens, scorer)
    return {groups[g][r]: values[sampled_mask(groups[g][r])] for (g, r), values in logprobs.items()}


def with_teacher_logprobs(learners: Learners, groups: Sequence[Group], config: Config) -> list[Group]:
    logprobs = rollout_logprobs(learners, [group.rollouts for group in groups], config, "teacher")
    if not all(np.isfinite(own).all() for own in logprobs.values()):
        raise RunError(f"the teacher {config.teacher.path} gave logprobs that are not finite")
    return [
        replace(group, rollouts=tuple(replace(r, teacher_logprobs=logprobs[r]) for r in group.rollouts))
        for group in groups
    ]


def learner_logprobs(
    learners: Learners,
    families: Sequence[Family],
    temperature: float,
    max_tokens: int,
    scorer: Scorer = "policy",
) -> dict[tuple[int, int], Floats]:
    """By (family, response)."""
    if not families:
        return {}
    rounds = pack(families, max_tokens, learners.ranks)
    logprobs: dict[tuple[int, int], Floats] = {}
    for rows, scores in zip(rounds, learners.score(rounds, temperature, scorer), strict=True):
        for row, flat in zip(rows, scores, strict=True):
            logprobs.update(
                zip(row.members, np.split(flat, np.cumsum(row.lengths, dtype=int))[:-1], strict=True)
            )
    return logprobs
