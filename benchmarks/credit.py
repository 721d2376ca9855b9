"""PEPO's credit for a step of the paper's size, and of ten times that, with every response weighted."""

import timeit

import numpy as np
import torch

from pepo_rl.algorithm.rules import CreditRule
from pepo_rl.config.schema import CreditConfig
from pepo_rl.records import Rollout


def credit_seconds() -> dict[str, float]:
    torch.set_num_threads(1)  # as on the driver
    shapes = [(512, 4096), (5120, 4096), (512, 40_960)]
    return {f"{responses} x {tokens}": _seconds(responses, tokens) for responses, tokens in shapes}


def _seconds(responses: int, tokens: int) -> float:
    entropies = np.random.default_rng(0).exponential(0.4, (responses, tokens)).astype(np.float32)
    ids, rule = np.zeros(tokens, np.int32), CreditRule(CreditConfig())
    rollouts = [Rollout(ids, h, h, "stop", 0, ids, "", "", 0, 0, "", "ok", 1.0, 1.0) for h in entropies]
    return float(np.median(timeit.repeat(lambda: rule(rollouts, [0.5] * responses), number=1, repeat=3)))
