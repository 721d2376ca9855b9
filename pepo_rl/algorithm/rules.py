"""Gives built-in and users' credit rules one calling convention, and checks what they return."""

import copy
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pepo_rl.algorithm.credit import BATCH_RULES, ROLLOUT_RULES
from pepo_rl.config import CreditConfig
from pepo_rl.errors import UserError
from pepo_rl.records import Floats, Logged, Rollout
from pepo_rl.user_code.loading import load_function, logged_numbers, split_logged

_USAGE = ". It is called as rule(rollout, advantage): rollout.entropies is a NumPy array, advantage a float"


class CreditRule:
    """Called with rollouts and their advantages, it returns each rollout's Â in fp32."""

    def __init__(self, config: CreditConfig) -> None:
        self._name, self._threshold = config.function or config.name, config.success_threshold
        self._function: Callable[..., Any]
        if config.function:
            self._function, self.needs_batch, self.needs_reference = _users_rule(config.function, config.args)
        else:
            self.needs_batch, self.needs_reference = config.name in BATCH_RULES, False
            rule = BATCH_RULES[config.name] if self.needs_batch else ROLLOUT_RULES[config.name]
            self._function = partial(rule, config=config)

    def __call__(self, rollouts: Sequence[Rollout], advantages: Sequence[float]) -> list[Floats]:
        return self.with_logged(rollouts, advantages)[0]

    def with_logged(
        self,
        rollouts: Sequence[Rollout],
        advantages: Sequence[float],
        references: Mapping[Rollout, Floats] | None = None,
    ) -> tuple[list[Floats], Logged]:
        """A rollout with no score is not shown to the rule, and gets 0."""
        scored = [(r, a) for r, a in zip(rollouts, advantages, strict=True) if r.status != "unscored"]
        shown = [self._with_threshold(rollout) for rollout, _ in scored]
        more = [[references[rollout] for rollout, _ in scored]] if references else []
        numbers: list[tuple[str, Any]] = []
        if self.needs_batch and shown:
            results, logged = split_logged(self._function(shown, [a for _, a in scored], *more))
            numbers += logged.items()
            if len(results) != len(shown):
                raise UserError(
                    f"the credit rule {self._name} returned {len(results)} results for {len(shown)} rollouts"
                )
        else:
            results = list(map(self._function, shown, [a for _, a in scored], *more))
        pairs = list(map(split_logged, results))
        numbers += [pair for _, logged in pairs for pair in logged.items()]
        checked = (self._checked(values, rollout) for (values, _), rollout in zip(pairs, shown, strict=True))
        credit = [np.zeros_like(r.logprobs) if r.status == "unscored" else next(checked) for r in rollouts]
        return credit, logged_numbers(numbers, f"the credit rule {self._name}")

    def _with_threshold(self, rollout: Rollout) -> Rollout:
        """So that `rollout.succeeded()` in a user's rule agrees with PEPO."""
        if self._threshold is None or rollout.success_above is None:
            return rollout
        return replace(rollout, success_above=self._threshold)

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


def _users_rule(spec: str, args: dict[str, Any]) -> tuple[Callable[..., Any], bool, bool]:
    """A rule asks for the whole batch by naming its first parameter `rollouts`."""
    function = load_function(spec, "credit.function")
    signature = inspect.signature(function)
    needs_reference = "reference_logprobs" in signature.parameters
    try:
        signature.bind(None, None, **args | ({"reference_logprobs": None} if needs_reference else {}))
    except TypeError as error:
        raise UserError(
            f"credit.function {spec} cannot be called as (rollout, advantage, **credit.args): {error}"
        ) from None
    needs_batch = next(iter(signature.parameters)) == "rollouts"

    def guarded(given: Any, advantage: Any, reference: Any = None) -> Any:
        keywords = args | ({"reference_logprobs": reference} if needs_reference else {})
        try:
            if not needs_batch:
                return function(_copy(given), advantage, **keywords)
            results, logged = split_logged(function(list(map(_copy, given)), np.array(advantage), **keywords))
            return list(results), logged
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[:2][-1]
            usage = _USAGE if isinstance(error, AttributeError | TypeError) and not needs_batch else ""
            raise UserError(
                f"the credit rule {spec} raised {type(error).__name__} at line {frame.lineno}: {error}{usage}"
            ) from error

    return guarded, needs_batch, needs_reference


def _copy(rollout: Rollout) -> Rollout:
    """A rule that edits its arrays in place must not change what is trained on or saved."""
    return replace(
        rollout,
        prompt_ids=rollout.prompt_ids.copy(),
        response_ids=rollout.response_ids.copy(),
        logprobs=rollout.logprobs.copy(),
        entropies=rollout.entropies.copy(),
        parts=dict(rollout.parts),
        episode=copy.deepcopy(rollout.episode),
    )
