"""From credited groups to micro-batches, leaving out every token that cannot move the gradient."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pepo_rl.config.schema import LossConfig
from pepo_rl.model.packing import pack
from pepo_rl.records import CreditedGroup, Floats, MicroBatch, PackedRow, Rollout
from pepo_rl.training.scoring import by_prompt, family, sampled_mask

Anchors = Mapping[Rollout, Floats]


def in_loss(rollout: Rollout, config: LossConfig) -> bool:
    return rollout.status != "unscored" and not (config.drop_truncated and rollout.finish_reason == "length")


def trained(group: CreditedGroup, config: LossConfig) -> list[tuple[Rollout, Floats]]:
    """The group's responses that need a forward pass, with their Â."""
    return [
        (rollout, credit)
        for rollout, credit in zip(group.rollouts, group.token_advantages, strict=True)
        if in_loss(rollout, config) and (config.reaches_every_token or credit.any())
    ]


def micro_batches(
    groups: Sequence[CreditedGroup],
    config: LossConfig,
    *,
    max_tokens: int,
    ranks: int,
    anchors: Anchors | None,
    version: int | None,
) -> list[list[MicroBatch]]:
    """Rounds of one micro-batch per rank.

    `anchors` holds the learner's logprobs at the step's start, once it has moved on from there. `version` is
    the policy version that it holds, or None between versions.
    """
    credits = [dict(trained(group, config)) for group in groups]
    members = [[(r, credit[r]) for r in same] for credit in credits for same in by_prompt(list(credit))]
    rounds = pack([family([r for r, _ in kept]) for kept in members], max_tokens, ranks) if members else []
    return [
        [_micro_batch(row, [members[f][r] for f, r in row.members], config, anchors, version) for row in rows]
        for rows in rounds
    ]


def _micro_batch(
    row: PackedRow,
    members: Sequence[tuple[Rollout, Floats]],
    config: LossConfig,
    anchors: Anchors | None,
    version: int | None,
) -> MicroBatch:
    rollouts = [rollout for rollout, _ in members]
    lengths = np.array([len(rollout.response_ids) for rollout in rollouts], dtype=int)
    advantages = _joined([credit for _, credit in members])
    needs_all = config.reaches_every_token or config.objective == "gspo"  # whose ratio is the response's mean
    selected = (advantages != 0) | needs_all
    engine = _joined([(rollout.mask or rollout).logprobs for rollout in rollouts])[selected]
    if config.anchor == "engine":
        anchor = engine
    else:
        anchor = None if anchors is None else _joined([anchors[rollout] for rollout in rollouts])[selected]
    weights = 1 / lengths if config.denominator == "responses" else np.ones(len(lengths))
    fresh = np.array([rollout.policy_version == version for rollout in rollouts], dtype=bool)
    taught = [rollout.teacher_logprobs for rollout in rollouts if rollout.teacher_logprobs is not None]
    in_row = np.concatenate([np.empty(0, bool), *map(sampled_mask, rollouts)])
    in_row[in_row.copy()] = selected  # a tool's or a user's token is read, and never trained
    return MicroBatch(
        row=row,
        selected=in_row,
        advantages=advantages[selected],
        weights=np.repeat(weights.astype(np.float32), lengths)[selected],
        engine_logprobs=engine,
        anchor_logprobs=anchor,
        comparable=np.repeat(fresh, lengths)[selected],
        entropies=_joined([rollout.entropies for rollout in rollouts])[selected],
        teacher_logprobs=_joined(taught)[selected] if len(taught) == len(rollouts) else None,
    )


def _joined(arrays: Sequence[Floats]) -> NDArray[Any]:
    return np.concatenate([np.empty(0, np.float32), *arrays], dtype=np.float32)
