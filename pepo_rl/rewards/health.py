"""Stops a run whose verifier fails too often, since each failure is trained in as a score of 0."""

from collections import deque
from collections.abc import Iterable

from pepo_rl.errors import RunError
from pepo_rl.records import Rollout, Verdict
from pepo_rl.rewards.settings import RewardConfig

# A share is taken over at least this many verdicts, so that one bad problem in a tiny step stops nothing.
_WINDOW = 256


class VerdictWatch:
    def __init__(self, config: RewardConfig) -> None:
        self._limit = config.max_error_share
        self._steps: deque[list[Verdict]] = deque()

    def observe(self, verdicts: Iterable[Verdict | Rollout]) -> None:
        """Takes the verdicts of one step, or of one evaluation."""
        # Truncated responses never reached the verifier, so they say nothing about it.
        if graded := [Verdict(v.score, v.status, v.detail) for v in verdicts if v.status != "truncated"]:
            self._steps.append(graded)
        while self._steps and sum(map(len, self._steps)) - len(self._steps[0]) >= _WINDOW:
            self._steps.popleft()
        window = [verdict for step in self._steps for verdict in step]
        failures = [verdict for verdict in window if verdict.status in ("error", "timeout")]
        errors = sum(verdict.status == "error" for verdict in failures)
        never_worked = 0 < errors == len(window) and self._limit < 1
        if never_worked or len(failures) > self._limit * max(len(window), _WINDOW):
            raise RunError(
                f"the reward failed on {len(failures)} of the last {len(window)} responses "
                f"(errors: {errors}, timeouts: {len(failures) - errors}), more than "
                f"reward.max_error_share={self._limit:g} allows. The last failure: {failures[-1].detail}"
            )
