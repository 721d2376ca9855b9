"""What a score must exceed to be a success, where credit.success_threshold does not say."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import mean

from pepo_rl.config.schema import Config
from pepo_rl.records import FAILED, SUM, UNGRADED, Rollout


def success_above(scores: Collection[float], baseline: float | None = None) -> float:
    """Among scores of 0 and 1 a success scores 1. Otherwise it beats their mean, or the tracker's v."""
    if set(scores) <= {0, 1}:
        return 0.0
    return mean(scores) if baseline is None else baseline  # an exact mean, so equal scores never beat it


def judged(group: Sequence[Rollout], baseline: float | None = None) -> tuple[Rollout, ...]:
    """The group, with `success_above` set. A failed verdict counts as the lowest score, or 0."""
    scores = [score for rollout in group if (score := rollout.deciding_score) is not None]
    scores += [min([0.0, *scores])] * sum(rollout.status in FAILED for rollout in group)
    above = success_above(scores, baseline)
    return tuple(replace(rollout, success_above=above) for rollout in group)


def by_runs_rule(group: tuple[Rollout, ...], config: Config) -> tuple[Rollout, ...]:
    """Without `relative_success`, a success scores above 0, by the heaviest part."""
    if config.behaviour.relative_success:
        return group
    decider = config.reward.heaviest.name
    return tuple(replace(r, success_above=None, success_part=r.success_part and decider) for r in group)


def passed(rollout: Rollout, threshold: float | None) -> bool | None:
    """Whether it is right, where the scores tell that. None if it has no deciding score."""
    if rollout.status in FAILED or not len(rollout.response_ids):
        return False
    return None if rollout.deciding_score is None else rollout.succeeded(threshold or 0.0)


def right_or_wrong(rollouts: Collection[Rollout]) -> bool:
    """Whether the deciding score is no sum, and is always 0 or 1, or always −1 or 1."""
    graded = [rollout for rollout in rollouts if rollout.status not in UNGRADED]
    scores = {rollout.deciding_score for rollout in graded} - {None}
    is_sum = any(rollout.success_part == SUM for rollout in graded)
    return not is_sum and (scores <= {0, 1} or scores <= {-1, 1})
