"""Joins and cuts sampling masks. Runs without torch."""

from collections.abc import Sequence

import numpy as np

from pepo_rl.records import Mask, SamplingMask


def joined(masks: Sequence[SamplingMask | None]) -> SamplingMask | None:
    if not (given := [mask for mask in masks if mask]):
        return None
    assert len(given) == len(masks), "a run has masks throughout or not at all"
    return SamplingMask(*map(np.concatenate, zip(*(vars(mask).values() for mask in given), strict=True)))


def of_tokens(mask: SamplingMask, chosen: Mask) -> SamplingMask:
    listed = np.repeat(chosen, mask.sizes * (mask.sizes > 1))
    return SamplingMask(mask.sizes[chosen], mask.ids[listed], mask.logprobs[chosen])


def over_episode(mask: SamplingMask, sampled: Mask) -> SamplingMask:
    """A tool's or a user's token counts as alone in its set, so the head skips it."""
    sizes, logprobs = np.ones(len(sampled), np.int32), np.zeros(len(sampled), np.float32)
    sizes[sampled], logprobs[sampled] = mask.sizes, mask.logprobs
    return SamplingMask(sizes, mask.ids, logprobs)
