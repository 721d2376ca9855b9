"""Compares the engines' logprobs with the learners', at every step."""

import numpy as np

from pepo_rl.config import Config
from pepo_rl.errors import RunError
from pepo_rl.protocols import Pools
from pepo_rl.records import Family, Rollout, Sums
from pepo_rl.step.scoring import learner_logprobs

_LIMITS = {"fp32": 0.005, "bf16": 0.1}  # nats per token
_PROBE_TOKENS = 32


def step_mismatch(sums: Sums, sample: Rollout, pools: Pools, config: Config, step: int) -> float:
    """From the step's own tokens. Where none met the weights that sampled it, both pools score a probe."""
    if sums.compared_tokens:
        return sums.mismatch / sums.compared_tokens
    prompt, response = sample.prompt_ids[-_PROBE_TOKENS:], sample.response_ids[:_PROBE_TOKENS]
    ours = learner_logprobs(pools.learners, [Family(prompt, (response,))], 1.0, 2 * _PROBE_TOKENS)[0, 0]
    mismatch = float(
        np.max([np.abs(theirs - ours).mean() for theirs in pools.engines.score(prompt, response)])
    )
    check_mismatch(mismatch, config, step)
    return mismatch


def check_mismatch(mismatch: float, config: Config, step: int) -> None:
    limit = config.run.max_logprob_mismatch or _LIMITS[config.model.dtype]
    if not mismatch <= limit:
        raise RunError(
            f"step {step}: the engines' logprobs differ from the learners' by {mismatch:.3g} nats per "
            f"token, above run.max_logprob_mismatch ({limit:g}). The two do not hold the same model"
        )
