"""The loss on an evaluation set, for the methods that need no reward."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pepo_rl.config.schema import Config
from pepo_rl.errors import RunError
from pepo_rl.evaluation.evaluator import orders_for
from pepo_rl.records import NO_REWARD, Example, Floats, Prompt, Rollout
from pepo_rl.rollout.examples import as_rollouts
from pepo_rl.rollout.generation import Generator
from pepo_rl.rollout.sampler import training_sampling
from pepo_rl.runs.records import HeldOutLoss

Sets = Mapping[str, Sequence[Prompt]]
Groups = Sequence[Sequence[Rollout]]
Logprobs = Callable[[Groups], Mapping[Rollout, Floats]]


def cross_entropies(sets: Sets, policy: Logprobs) -> list[HeldOutLoss]:
    """Of the sets that have examples."""
    return [
        _loss(name, [as_rollouts(prompt, at) for at, prompt in enumerate(examples)], policy)
        for name, prompts in sets.items()
        if (examples := [prompt for prompt in prompts if isinstance(prompt.problem, Example)])
    ]


def teacher_kls(sets: Sets, config: Config, generator: Generator, teacher: Logprobs) -> list[HeldOutLoss]:
    """On one response to each prompt, from the training sampler."""
    samples = {}
    for name, prompts in sets.items():
        ungraded = [replace(prompt, reward=NO_REWARD) for prompt in prompts if not prompt.too_long]
        started = generator.start(orders_for(name, ungraded, 1, training_sampling(config), config.seed))
        samples[name] = [group.result() for group in started] + [()] * (len(prompts) - len(ungraded))
    return [_loss(name, groups, teacher) for name, groups in samples.items()]


def _loss(name: str, groups: Groups, logprobs: Logprobs) -> HeldOutLoss:
    """The mean of the engine's logprob, which an example has as 0, less that of `logprobs`."""
    if not (fitting := list(filter(None, groups))):
        raise RunError(
            f"{name} has no loss, as each of its rows is too long for the model, or over "
            "data.max_prompt_tokens + rollout.max_new_tokens"
        )
    gaps = np.concatenate([rollout.logprobs - own for rollout, own in logprobs(fitting).items()], dtype=float)
    if not np.isfinite(gaps).all():
        raise RunError(f"the loss on {name} is not finite")
    return HeldOutLoss(
        name=name, loss=float(gaps.mean()), loss_tokens=len(gaps), loss_left_out=len(groups) - len(fitting)
    )
