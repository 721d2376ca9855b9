"""Calls a built-in objective or a user's on each response of a micro-batch, and checks what it returns."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pepo_rl.algorithm.estimator import Estimator
from pepo_rl.algorithm.loss import OBJECTIVES, cross_entropy
from pepo_rl.algorithm.rules import CreditRule
from pepo_rl.algorithm.weigher import Weigher
from pepo_rl.config.schema import Config, LossConfig
from pepo_rl.errors import UserError
from pepo_rl.user_code.function import UserFunction
from pepo_rl.user_code.loading import split_logged

INPUTS = (
    *("logprobs", "old_logprobs", "engine_logprobs", "reference_logprobs", "teacher_logprobs"),
    *("advantages", "entropies", "current_entropies"),
)


class Outcome(NamedTuple):
    losses: Tensor
    clipped: Tensor  # for each token
    logged: list[tuple[str, Any]]  # kept as tensors, as reading one would sync the GPU


class Objective:
    def __init__(self, config: LossConfig, *, supervised: bool = False) -> None:
        self._spec = spec = config.function
        if spec:
            self.function, self._args = UserFunction.load(spec, "loss.function"), config.args
        else:
            bounds = {name: getattr(config, name) for name in ("clip_low", "clip_high", "dual_clip")}
            self.function = UserFunction(cross_entropy if supervised else OBJECTIVES[config.objective])
            self._args = {name: value for name, value in bounds.items() if value is not None}
        self.needs = [name for name in INPUTS if name in self.function.parameters]
        if cause := self.function.refusal(**{**dict.fromkeys(self.needs), **self._args}):
            raise UserError(
                f"loss.function {spec} can be given only {', '.join(INPUTS)} and loss.args: {cause}"
            )
        if taken := self._args.keys() & self.needs:
            raise UserError(f"loss.args.{min(taken)} has the name of an input of loss.function {spec}")
        if supervised and (sampled := {"old_logprobs", "engine_logprobs", "entropies"} & set(self.needs)):
            raise UserError(f"loss.function {spec} names {min(sampled)}, but method=sft samples nothing")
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
            if self._spec:
                values, numbers = self._users(given)
                clipped.append(torch.zeros_like(values, dtype=torch.bool))
                logged += numbers.items()
            else:
                values, numbers = self.function(**given, **self._args)
                clipped.append(numbers["clipped"] if numbers else torch.zeros_like(values, dtype=torch.bool))
            losses.append(values)
        return Outcome(torch.cat(losses), torch.cat(clipped) & (inputs["advantages"] != 0), logged)

    def _users(self, given: Mapping[str, Tensor]) -> tuple[Tensor, Mapping[str, Any]]:
        copies = {name: values.clone() for name, values in given.items()}  # which it may edit in place
        with self.function.reporting("the loss"):
            values, numbers = split_logged(self.function(**copies, **self._args))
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
    named = "reference_logprobs" in Objective(config.loss).needs or CreditRule(config.credit).needs_reference
    return bool(config.loss.kl) or named


def function_digests(config: Config) -> dict[str, str]:
    """The fingerprints of the credit rule, and of a custom loss, advantage or selection. All are checked."""
    loss, credit = Objective(config.loss, supervised=config.supervised), CreditRule(config.credit)
    for function, needs in ((loss.function, loss.needs), (credit.function, credit.needs)):
        if "teacher_logprobs" in needs and not config.teacher.path:
            raise UserError(f"{function.spec} names teacher_logprobs, so it needs teacher.path")
    functions = {
        "credit": credit.function,
        "loss": loss.function,
        "advantage": Estimator(config.advantage).function,
        "selection": Weigher(spec).function if (spec := config.data.selection_function) else None,
    }
    return {name: own.fingerprint for name, own in functions.items() if own and own.spec}
