"""What each training prompt has scored, and from that the chance that its next group has signal."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln

from pepo_rl.algorithm.tracker import Indices, Tracker
from pepo_rl.records import Floats, Group

_PER_VISIT = 0.5  # what a visit leaves of a prompt's counts
_PER_STEP = 0.9  # what a step leaves of a source's
_SHORTEST_HALF_LIFE = 20  # steps
# A source starts from six hopeful groups, and fades back to them. With fewer, two unlucky ones starve it.
_UNTRIED = 6 * np.array([1, 0.9, 0.5])


class Summary(NamedTuple):
    """What a user's selection is given. A prompt never tried has 0 in each."""

    visits: Indices
    mean_score: Floats
    last_step: Indices


def chance_of_signal(successes: Floats, failures: Floats, responses: int) -> Floats:
    """That so many responses are not all right or all wrong, given Beta counts."""
    alike = betaln(successes + responses, failures), betaln(successes, failures + responses)
    return 1 - np.exp(alike - betaln(successes, failures)).sum(0)


class History:
    """`sources` numbers each prompt's. Under the tracker, the counts are the tracker's."""

    def __init__(self, sources: Indices, tracker: Tracker | None, group_size: int, per_step: int) -> None:
        count = len(sources)
        self.counts, self._tracked = tracker or Tracker(np.zeros(count), np.zeros(count)), bool(tracker)
        self._sources, self._group_size = sources, group_size
        self._half_life = max(count / per_step, _SHORTEST_HALF_LIFE)  # a pass over the data
        self._visits, self._last_step = np.zeros((2, count), np.int64)
        self._differed = np.zeros(count)  # groups whose rewards did, faded as the counts are
        self._graded = np.zeros(sources.max() + 1, bool)  # a source that has had a reward other than 0 or 1
        self._by_source = np.zeros((sources.max() + 1, 3))  # groups, those that differed, their mean scores

    def record(self, step: int, groups: Sequence[Group]) -> None:
        self._by_source *= _PER_STEP
        for group in groups:
            at, scored = group.prompt.index, [rollout for rollout in group.rollouts if rollout.has_score]
            if scored and not self._tracked:
                total, rewards = sum(r.score for r in scored), {r.reward for r in scored}
                left = _PER_VISIT * self._freshness(at, step)
                self.counts.alpha[at] = left * self.counts.alpha[at] + total
                self.counts.beta[at] = left * self.counts.beta[at] + len(scored) - total
                self._differed[at] = left * self._differed[at] + (len(rewards) > 1)
                self._graded[self._sources[at]] |= not rewards | {r.score for r in scored} <= {0, 1}
                self._by_source[self._sources[at]] += 1, len(rewards) > 1, total / len(scored)
            self._visits[at] += 1
            self._last_step[at] = step

    def signal(self, prompts: Indices, step: int) -> Floats:
        """The chance that a group's rewards differ."""
        groups, differed, scores = (self._by_source + _UNTRIED)[self._sources[prompts]].T
        share, mean = differed / groups, np.clip(scores / groups, 0.02, 0.98)
        left = self._freshness(prompts, step)
        successes, failures = left * self.counts.alpha[prompts], left * self.counts.beta[prompts]
        tried = (successes + failures) / self._group_size
        chances = (left * self._differed[prompts] + share / 2) / (tried + 1 / 2)
        binary = (tried > 0) & ~self._graded[self._sources[prompts]]
        chances[binary] = chance_of_signal(
            (successes + mean)[binary], (failures + 1 - mean)[binary], self._group_size
        )
        return np.minimum(chances, 1)

    def summary(self) -> Summary:
        responses = self.counts.alpha + self.counts.beta
        mean_score = self.counts.alpha / np.where(responses > 0, responses, 1)
        return Summary(self._visits.copy(), mean_score, self._last_step.copy())

    def state(self) -> dict[str, NDArray[Any]]:
        return vars(self.counts) | {
            "visits": self._visits,
            "last_step": self._last_step,
            "differed": self._differed,
            "graded": self._graded,
            "by_source": self._by_source,
        }

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        for name, own in self.state().items():
            own[:] = state.get(name, own)

    def _freshness(self, prompts: Indices | int, step: int) -> Floats:
        return 0.5 ** ((step - self._last_step[prompts]) / self._half_life)
