"""The learners' logprobs of given responses, with no gradient."""

from collections.abc import Sequence

import numpy as np

from pepo_rl.model.packing import pack
from pepo_rl.protocols import Learners
from pepo_rl.records import Family, Floats


def learner_logprobs(
    learners: Learners,
    families: Sequence[Family],
    temperature: float,
    max_tokens: int,
    reference: bool = False,
) -> dict[tuple[int, int], Floats]:
    """By (family, response). With `reference`, those of the initial policy."""
    if not families:
        return {}
    rounds = pack(families, max_tokens, learners.ranks)
    logprobs: dict[tuple[int, int], Floats] = {}
    for rows, scores in zip(rounds, learners.score(rounds, temperature, reference), strict=True):
        for row, flat in zip(rows, scores, strict=True):
            logprobs.update(
                zip(row.members, np.split(flat, np.cumsum(row.lengths, dtype=int))[:-1], strict=True)
            )
    return logprobs
