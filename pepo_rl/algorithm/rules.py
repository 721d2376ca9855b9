"""Gives built-in and users' credit rules one calling convention, and checks what they return."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pepo_rl.algorithm.credit import BATCH_RULES, ROLLOUT_RULES
from pepo_rl.config import CreditConfig
from pepo_rl.errors import UserError
from pepo_rl.records import Floats, Rollout
from pepo_rl.user_code import load_function

_USAGE = ". It is called as rule(rollout, advantage): rollout.entropies is a NumPy array, advantage a float"


class CreditRule:
    """Called with rollouts and their advantages, it returns each rollout's Â in fp32."""

    def __init__(self, config: CreditConfig) -> None:
        self._name = config.function or config.name
        self._function: Callable[..., Any]
        if config.function:
            self._function, self.needs_batch = _users_rule(config.function, config.args)
        else:
            self.needs_batch = config.name in BATCH_RULES
            rule = BATCH_RULES[config.name] if self.needs_batch else ROLLOUT_RULES[config.name]
            self._function = partial(rule, config=config)

    def __call__(self, rollouts: Sequence[Rollout], advantages: Sequence[float]) -> list[Floats]:
        if self.needs_batch:
            results = list(self._function(list(rollouts), list(advantages)))
            if len(results) != len(rollouts):
                raise UserError(
                    f"the credit rule {self._name} returned {len(results)} results "
                    f"for {len(rollouts)} rollouts"
                )
        else:
            results = [self._function(r, a) for r, a in zip(rollouts, advantages, strict=True)]
        return [self._checked(result, rollout) for result, rollout in zip(results, rollouts, strict=True)]

    def _checked(self, result: Any, rollout: Rollout) -> Floats:
        try:
            with np.errstate(over="ignore"):
                values = np.array(result.tolist() if hasattr(result, "detach") else result, dtype=np.float32)
        except (TypeError, ValueError):
            fault = f"a {type(result).__name__} that is not an array of numbers"
        else:
            if values.shape != rollout.response_ids.shape:
                got = "None" if result is None else f"shape {list(values.shape)}"
                fault = (
                    f"{got}, not one value for each of {len(rollout.response_ids)} tokens (the wrong length),"
                )
            elif not (finite := np.isfinite(values)).all():
                fault = f"a value that is not finite ({values[~finite][0]} at token {finite.argmin()})"
            else:
                return values
        raise UserError(
            f"the credit rule {self._name} returned {fault} for sample {rollout.sample} of problem "
            f"{rollout.problem_id}"
        )


def _users_rule(spec: str, args: dict[str, Any]) -> tuple[Callable[..., Any], bool]:
    """A rule asks for the whole batch by naming its first parameter `rollouts`."""
    function = load_function(spec, "credit.function")
    signature = inspect.signature(function)
    try:
        signature.bind(None, None, **args)
    except TypeError as error:
        raise UserError(
            f"credit.function {spec} cannot be called as (rollout, advantage, **credit.args): {error}"
        ) from None
    needs_batch = next(iter(signature.parameters)) == "rollouts"

    def guarded(given: Any, advantage: Any) -> Any:
        try:
            if needs_batch:
                return list(function([_copy(rollout) for rollout in given], np.array(advantage), **args))
            return function(_copy(given), advantage, **args)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[:2][-1]
            usage = _USAGE if isinstance(error, AttributeError | TypeError) and not needs_batch else ""
            raise UserError(
                f"the credit rule {spec} raised {type(error).__name__} at line {frame.lineno}: {error}{usage}"
            ) from error

    return guarded, needs_batch


def _copy(rollout: Rollout) -> Rollout:
    """A rule that edits its arrays in place must not change what is trained on or saved."""
    return replace(
        rollout,
        prompt_ids=rollout.prompt_ids.copy(),
        response_ids=rollout.response_ids.copy(),
        logprobs=rollout.logprobs.copy(),
        entropies=rollout.entropies.copy(),
    )
