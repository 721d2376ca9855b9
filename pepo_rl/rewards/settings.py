"""The `reward.*` settings."""

import math
from dataclasses import dataclass

from pepo_rl.errors import UserError

BUILT_IN = ("math", "code")


def names_a_reward(text: str) -> bool:
    """Where one word chooses the reward, it may be the custom function itself."""
    return text in (*BUILT_IN, "custom") or ":" in text


@dataclass
class RewardConfig:
    name: str = "math"
    """math, code or custom; chosen with `reward=`."""
    function: str | None = None
    """Custom: file.py:name or module:name of score(response, problem), which returns a number."""
    last_number: bool = False
    """For math: the last number counts where there is no box."""
    score_truncated: bool = False
    """For math and code: grade a truncated response, which otherwise scores 0."""
    timeout: float | None = None
    """Seconds for one math or custom verdict, without waits for a core; null is 5 and 30 respectively."""
    workers: int | None = None
    """Grading processes; null is one per core that this process may use, up to 32."""
    max_error_share: float = 0.1
    """A run stops when more than this share of its verdicts are errors or timeouts; 1 never stops it."""
    sandbox: bool = True
    """For code: false runs the model's programs with your own access to files and the network."""
    test_seconds: float = 6.0
    """For code: seconds for one test case, or for one file of test functions."""
    memory_mib: int = 2048
    """For code: a program's address space, in MiB."""
    output_mib: int = 64
    """For code: what a program may print, and what it may keep on disk, in MiB."""

    @property
    def spec(self) -> str:
        """`math`, `code` or the custom function."""
        return self.function if self.name == "custom" and self.function else self.name

    def seconds_for(self, spec: str) -> float:
        """How long a worker may spend on one verdict."""
        if spec == "code":
            return math.inf  # the worker holds each test to `test_seconds`, and there may be any number
        return self.timeout or (5.0 if spec == "math" else 30.0)

    def check(self) -> None:
        if self.name not in (*BUILT_IN, "custom"):
            raise UserError(f"reward must be math, code or custom, not {self.name!r}")
        if self.name == "custom" and not self.function:
            raise UserError("reward=custom needs reward.function=file.py:name or module:name")
        if self.name != "custom" and self.function is not None:
            raise UserError(f"reward.function is set, but reward={self.name} ignores it; add reward=custom")
        if self.function is not None and not all(self.function.rpartition(":")):
            raise UserError(f"reward.function must be file.py:name or module:name, not {self.function!r}")
        for key in ("timeout", "workers", "test_seconds", "output_mib"):
            value = getattr(self, key)
            if value is not None and not 0 < value < math.inf:
                raise UserError(f"reward.{key} must be above 0 and finite, not {value}")
        if self.memory_mib < 128:
            raise UserError(
                f"reward.memory_mib must be at least 128, for Python itself, not {self.memory_mib}"
            )
        if not 0 <= self.max_error_share <= 1:
            raise UserError(f"reward.max_error_share must be from 0 to 1, not {self.max_error_share}")
