import numpy as np
import pytest

from pepo_rl.algorithm.rules import CreditRule
from pepo_rl.config.schema import CreditConfig
from pepo_rl.records import Rollout


@pytest.mark.parametrize(("length", "scale", "count"), [(20, 1, 1), (2600, 1, 5), (20, 1e-3, 0)])
def test_a_few_tokens_of_high_covariance_lose_their_advantage(length, scale, count):
    random, rollouts = np.random.default_rng(length), []
    for sample in range(10):
        ids, logprobs = random.integers(0, 99, length), -random.exponential(2, length).astype(np.float32)
        rollouts.append(Rollout(ids, logprobs, -logprobs, "stop", 0, ids, "", "", 0, sample, "", "ok", 0, 0))
    advantages, rule = scale * random.normal(1, 1, 10), CreditRule(CreditConfig("clip_cov"))
    credit, logprobs = np.array(rule(rollouts, advantages)), np.array([r.logprobs for r in rollouts])
    covariance = (advantages - advantages.mean())[:, None] * (logprobs - logprobs.mean())
    dropped = credit == 0
    assert dropped.sum() == count and ((covariance[dropped] > 1) & (covariance[dropped] < 5)).all()
    assert (dropped | (credit == np.float32(advantages)[:, None])).all()
    assert np.array_equal(rule(rollouts, advantages), credit)
