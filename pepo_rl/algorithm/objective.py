"""Calls a built-in objective or a user's on each response of a micro-batch, and checks what it returns."""

import inspect
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pepo_rl.algorithm.loss import OBJECTIVES
from pepo_rl.config import Config, LossConfig
from pepo_rl.errors import UserError
from pepo_rl.user_code.loading import load_function, source_digest, split_logged

INPUTS = (
    *("logprobs", "old_logprobs", "engine_logprobs", "reference_logprobs"),
    *("advantages", "entropies", "current_entropies"),
)


class Outcome(NamedTuple):
    losses: Tensor
    clipped: Tensor  # for each token
    logged: list[tuple[str, Any]]  # kept as tensors, as reading one would sync the GPU


class Objective:
    def __init__(self, config: LossConfig) -> None:
        self._spec = spec = config.function
        if spec:
            self._function, self._args = load_function(spec, "loss.function"), config.args
        else:
            bounds = {name: getattr(config, name) for name in ("clip_low", "clip_high", "dual_clip")}
            self._function = OBJECTIVES[config.objective]
            self._args = {name: value for name, value in bounds.items() if value is not None}
        signature = inspect.signature(self._function)
        self.needs = [name for name in INPUTS if name in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self.needs), **self._args)
        except TypeError as error:
            raise UserError(
                f"loss.function {spec} can be given only {', '.join(INPUTS)} and loss.args: {error}"
            ) from None
        if not {"logprobs", "current_entropies"} & set(self.needs):
            raise UserError(
                f"loss.function {spec} must name logprobs or current_entropies, to have a gradient"
            )

    def __call__(self, inputs: Mapping[str, Tensor], lengths: Sequence[int]) -> Outcome:
        """`lengths` splits each input into responses."""
        nothing = inputs["logprobs"][:0]  # keeps the loss in the graph when a rank has no responses
        losses, clipped = [nothing], [nothing.bool()]
        logged: list[tuple[str, Any]] = []
        split = [inputs[name].split(list(lengths)) for name in self.needs] if lengths else []
        for pieces in zip(*split, strict=True):
            given = dict(zip(self.needs, pieces, strict=True))
            values, numbers = self._users(given) if self._spec else self._function(**given, **self._args)
            own = {} if self._spec else numbers
            losses.append(values)
            clipped.append(own["clipped"] if own else torch.zeros_like(values, dtype=torch.bool))
            logged += numbers.items() if self._spec else []
        return Outcome(torch.cat(losses), torch.cat(clipped) & (inputs["advantages"] != 0), logged)

    def _users(self, given: Mapping[str, Tensor]) -> tuple[Tensor, Mapping[str, Any]]:
        copies = {name: values.clone() for name, values in given.items()}  # which it may edit in place
        try:
            values, numbers = split_logged(self._function(**copies, **self._args))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[:2][-1]
            raise UserError(
                f"the loss {self._spec} raised {type(error).__name__} at line {frame.lineno}: {error}"
            ) from None
        shape = given[self.needs[0]].shape
        if not (isinstance(values, Tensor) and values.shape == shape):
            got = (
                f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            )
            raise UserError(
                f"the loss {self._spec} returned {got}, not one loss for each of {shape[0]} tokens"
            )
        if not values.requires_grad and values.any():
            raise UserError(f"the loss {self._spec} returned values that have no gradient")
        return values, numbers


def needs_reference(config: Config) -> bool:
    """Whether the learners must hold the initial policy too."""
    rule = config.credit.function and load_function(config.credit.function, "credit.function")
    named = [*Objective(config.loss).needs, *(inspect.signature(rule).parameters if rule else ())]
    return bool(config.loss.kl) or "reference_logprobs" in named


def function_digests(config: Config) -> dict[str, str]:
    """The fingerprints of the credit rule, and of a custom loss, which is checked first."""
    Objective(config.loss)
    credit = {"credit": source_digest(config.credit.function or config.credit.name)}
    return credit | ({"loss": source_digest(config.loss.function)} if config.loss.function else {})
