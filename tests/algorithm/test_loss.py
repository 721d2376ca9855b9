import pytest
import torch

from pepo_rl.algorithm.loss import policy_loss
from pepo_rl.config import LossConfig


def loss_and_gradient(ratios, advantages, **settings):
    logprobs = torch.tensor(ratios, dtype=torch.float64).log().float().requires_grad_()
    config = LossConfig(**settings)
    losses, clipped = policy_loss(
        logprobs, torch.zeros(len(ratios)), torch.tensor(advantages), [len(ratios)], config
    )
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
