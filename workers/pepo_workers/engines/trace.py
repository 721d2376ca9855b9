"""What a sampler reports of each token, and a response's record of that."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pepo_rl.records import LARGEST_SET, Completion, FinishReason, Floats, Ids, SamplingMask


class Report(NamedTuple):
    """One row for each token. The columns in brackets are there only under the sampling mask."""

    floats: Tensor  # logprob, entropy, logprob within the set
    integers: Tensor  # policy version, (the set's size, its ids)


def report(
    logits: Tensor,
    temperatures: Tensor,
    stats: tuple[Tensor, Tensor],
    tokens: Tensor,
    sets: tuple[Tensor, Tensor] | None,
    version: int,
) -> Report:
    """`stats` are `token_stats`'. `sets` are each row's size, and that many ids of those that follow."""
    entropies, log_normalisers = stats
    chosen = logits.gather(1, tokens[:, None])[:, 0].float() / temperatures
    integers, within = torch.full_like(tokens, version, dtype=torch.int32)[:, None], log_normalisers
    if sets:
        sizes, ids = sets[0] * (sets[0] <= LARGEST_SET), sets[1]
        inside = torch.arange(ids.shape[1], device=ids.device) < sizes[:, None]
        kept = logits.gather(1, (ids * inside).long()).float() / temperatures[:, None]
        within = torch.where(sizes > 0, kept.masked_fill(~inside, -torch.inf).logsumexp(1), log_normalisers)
        integers = torch.cat([integers, sizes[:, None].int(), ids.int()], 1)
    return Report(torch.stack([chosen - log_normalisers, entropies, chosen - within], 1), integers)


class Trace:
    def __init__(self) -> None:
        self._floats, self._versions, self._sizes, self._ids = array("f"), array("i"), array("i"), array("i")

    def __len__(self) -> int:
        return len(self._versions)

    @property
    def first_version(self) -> int:
        return self._versions[0]

    def append(self, floats: Floats, integers: Ids) -> None:
        """Takes a row of a `Report`."""
        self._floats.frombytes(floats.tobytes())
        self._versions.append(integers[0])
        if len(integers) > 1:
            self._sizes.append(size := integers[1])
            self._ids.frombytes(integers[2 : 2 + size * (size > 1)].tobytes())

    def completion(self, tokens: Sequence[int], finish_reason: FinishReason) -> Completion:
        logprobs, entropies, within = np.array(self._floats).reshape(len(tokens), 3).T.copy()
        mask = SamplingMask(np.array(self._sizes), np.array(self._ids), within) if self._sizes else None
        ids, versions = np.array(tokens, np.int32), np.array(self._versions)
        return Completion(
            ids, logprobs, entropies, finish_reason, self.first_version, policy_versions=versions, mask=mask
        )
