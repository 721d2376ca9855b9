"""Calls a user's selection, and checks the weights that it returns."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from pepo_rl.algorithm.history import Summary
from pepo_rl.errors import UserError
from pepo_rl.records import Floats, Problem
from pepo_rl.user_code.function import UserFunction

_INPUTS = ("problems", "history", "step")


class Weigher:
    def __init__(self, spec: str) -> None:
        self.function = function = UserFunction.load(spec, "data.selection")
        self._by_name = not function.refusal(**function.accepted(dict.fromkeys(_INPUTS)))
        if not self._by_name and (cause := function.refusal(*_INPUTS)):
            raise UserError(f"data.selection {spec} can be given only {', '.join(_INPUTS)}: {cause}")

    def __call__(self, problems: Sequence[Problem], history: Summary, step: int) -> Floats:
        function, given = self.function, dict(zip(_INPUTS, (problems, history, step), strict=True))
        with function.reporting("the selection"):
            result = function(**function.accepted(given)) if self._by_name else function(*given.values())
        weights = np.asarray(np.nan)
        with suppress(TypeError, ValueError):
            weights = np.asarray(result, float)
        opening = f"at step {step} the selection {function.spec} returned"
        if weights.shape != (len(problems),):
            got = f"{weights.shape} weights" if weights.ndim else f"{result!r:.50}"
            raise UserError(f"{opening} {got}, not one for each of the {len(problems):,} training problems")
        for at in np.flatnonzero(~((weights >= 0) & (weights < np.inf)))[:1]:
            raise UserError(
                f"{opening} {weights[at]} for problem {problems[at].id}, not a weight of 0 or more"
            )
        if not weights.any():
            raise UserError(f"{opening} 0 for every problem, so there is nothing to train on")
        return weights
