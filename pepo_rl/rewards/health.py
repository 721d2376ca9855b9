"""What a failed verdict scores, and when there are too many of them to go on."""

from collections import deque
from collections.abc import Iterable, Sequence

from pepo_rl.errors import RunError
from pepo_rl.records import FAILED, Rollout, Status, Verdict
from pepo_rl.rewards.settings import RewardConfig

# A share is taken over at least this many verdicts, so that one bad problem in a tiny step stops nothing.
_WINDOW = 256


def failure_score(verdicts: Sequence[Verdict | Rollout]) -> float:
    """The score to give the failed verdicts among these, so that none outranks a graded response."""
    return min([0.0, *(verdict.score for verdict in verdicts if verdict.status not in FAILED)])


class VerdictWatch:
    def __init__(self, config: RewardConfig) -> None:
        self._limit = config.max_error_share
        self._steps: deque[list[Status]] = deque()
        self._last_failure = ""

    def observe(self, rollouts: Iterable[Rollout]) -> None:
        """Takes those of one step, or of one evaluation."""
        # Truncated responses never reached the verifier, so they say nothing about it.
        if graded := [rollout for rollout in rollouts if rollout.status != "truncated"]:
            self._steps.append([rollout.status for rollout in graded])
        for rollout in graded:
            if rollout.status in FAILED:
                self._last_failure = rollout.detail
        while self._steps and sum(map(len, self._steps)) - len(self._steps[0]) >= _WINDOW:
            self._steps.popleft()
        window = [status for step in self._steps for status in step]
        errors, timeouts = window.count("error"), window.count("timeout")
        if len(window) >= _WINDOW and set(window) == {"unscored"} and self._limit < 1:
            raise RunError(f"the reward returned None for each of the last {len(window)} responses")
        never_worked = 0 < errors == len(window) and self._limit < 1
        if never_worked or errors + timeouts > self._limit * max(len(window), _WINDOW):
            raise RunError(
                f"the reward failed on {errors + timeouts} of the last {len(window)} responses "
                f"(errors: {errors}, timeouts: {timeouts}), more than "
                f"reward.max_error_share={self._limit:g} allows. The last failure: {self._last_failure}"
            )
