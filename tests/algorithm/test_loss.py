import math

import pytest
import torch

from pepo_rl.algorithm.objective import Objective
from pepo_rl.config.schema import LossConfig


def loss_and_gradient(ratios, advantages, q=1.0, **settings):
    logprobs = torch.tensor(ratios, dtype=torch.float64).log().float().requires_grad_()
    old = torch.full([len(ratios)], math.log(q))
    inputs = {"logprobs": logprobs + old, "advantages": torch.tensor(advantages)}
    inputs |= dict.fromkeys(["old_logprobs", "engine_logprobs", "reference_logprobs"], old)
    inputs["entropies"] = torch.arange(len(ratios)).float()
    losses, clipped, _ = Objective(LossConfig(**settings))(inputs, [len(ratios)])
    losses.sum().backward()
    return losses.tolist(), logprobs.grad.tolist(), clipped.tolist()


def test_clipping_on_paper():
    losses, gradient, clipped = loss_and_gradient([0.5, 1.25, 1.5, 0.5, 0.9, 5], [1.0, 1, 1, -1, -1, -1])
    assert losses == pytest.approx([-0.5, -1.25, -1.28, 0.8, 0.9, 5])
    assert gradient == pytest.approx([-0.5, -1.25, 0, 0, 0.9, 5])
    assert clipped == [False, False, True, True, False, False]


def test_dual_clip_caps_only_negative_advantages():
    losses, gradient, _ = loss_and_gradient([2, 5, 5], [-1.0, -1, 1], dual_clip=3)
    assert losses == pytest.approx([2, 3, -1.28]) and gradient == pytest.approx([2, 0, 0])


def test_cispo_keeps_a_clipped_tokens_gradient():
    assert loss_and_gradient([0.1, 5], [2.0, -2], objective="cispo")[1] == pytest.approx([-0.2, 2.56])


def test_gspo_shares_one_ratio_and_keeps_each_tokens_gradient():
    losses, gradient, _ = loss_and_gradient([0.25, 1], [1.0, 3], objective="gspo")
    assert losses == pytest.approx([-0.5, -1.5]) and gradient == pytest.approx([-0.5, -1.5])


def test_an_enormous_clipped_ratio_has_no_gradient_and_no_nan():
    assert loss_and_gradient([1e100], [1.0])[1] == [0]


def test_sapo_has_ppos_gradient_at_a_ratio_of_one():
    losses, gradient, _ = loss_and_gradient([1, 1, 1e100], [1.0, -1, -1], objective="sapo")
    assert losses == pytest.approx([-2, 2 / 1.05, 4 / 1.05]) and gradient == pytest.approx([-1, 1, 0])


def test_dppo_stops_only_what_has_moved_far_in_the_advantages_direction():
    _, gradient, _ = loss_and_gradient([1.5, 1.5, 1.3, 0.5, 0.5], [1.0, -1, 1, 1, -1], 0.5, objective="dppo")
    assert gradient == pytest.approx([0, 1.5, -1.3, -0.5, 0])


def test_archer_on_paper():
    losses, gradient, _ = loss_and_gradient([2, 20, 1.4, 1, 1.4], [0.0, -1, 1, 1, 1], objective="archer")
    kl = [0.001 * (1 / ratio - 1 + math.log(ratio)) for ratio in (2, 20, 1.4)]
    assert losses == pytest.approx([kl[0], 10 + kl[1], kl[2] - 1.2, -1, -1.4])
    assert gradient == pytest.approx([0.0005, 0.00095, 0.001 * (1 - 1 / 1.4), -1, -1.4], rel=1e-4)
