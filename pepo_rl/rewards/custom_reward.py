"""A user's own function as the reward."""

import inspect
import math
import reprlib
import traceback
from pathlib import Path

from pepo_rl.errors import UserError
from pepo_rl.records import Problem, Verdict
from pepo_rl.user_code import load_function


class CustomReward:
    def __init__(self, spec: str) -> None:
        self._spec = spec
        self._function = load_function(spec, "reward.function")
        if inspect.iscoroutinefunction(self._function):
            raise UserError(f"reward.function: {spec} is async; give a plain function that calls asyncio.run")
        try:
            inspect.signature(self._function).bind("response", "problem")
        except TypeError as error:
            raise UserError(f"reward.function: {spec} must take (response, problem): {error}") from None
        except ValueError:  # compiled functions may not declare a signature
            pass

    def __call__(self, response: str, problem: Problem) -> Verdict:
        try:
            score = self._function(response, problem)
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[:2][-1]  # the line in the user's function
            place = f"{Path(frame.filename).name}, line {frame.lineno}"
            return Verdict(0.0, "error", f"{type(error).__name__} in {place}: {error}")
        # NumPy's and torch's scalars count. A string does not, though float() would read it.
        if isinstance(score, str | bytes) or not hasattr(score, "__float__") or not math.isfinite(score):
            return Verdict(0.0, "error", f"{self._spec} returned {reprlib.repr(score)}, not a finite number")
        return Verdict(float(score), "ok")
