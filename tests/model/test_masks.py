"""The head under a sampling mask, against a plain softmax in float64."""

import numpy as np
import pytest
import torch

from pepo_rl.model import head as head_module
from pepo_rl.model.head import Head, Projection
from pepo_rl.records import SamplingMask
from tests.devices import ALSO_ON_A_GPU, DEVICE

pytestmark = ALSO_ON_A_GPU
WORDS, WIDTH = 1000, 16


@pytest.mark.parametrize("sizes", [[0, 1, 2, 5, 300] * 4, [1, 1, 1], [0, 0], [3, 1, 7]])
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("projection", [Projection(), Projection(0.5, 3.0)])
def test_logprobs_and_gradients(monkeypatch, sizes, whole, projection):
    monkeypatch.setattr(head_module, "BLOCK_BYTES", 1)  # so that most blocks hold none of a token's set
    random, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    sets = [random.choice(WORDS, size or WORDS, replace=False) for size in sizes]
    listed = [own for own, size in zip(sets, sizes, strict=True) if size > 1]
    mask = SamplingMask(np.int32(sizes), np.int32(np.concatenate([[], *listed])), np.zeros(len(sizes)))
    targets = torch.tensor([own[-1] for own in sets])
    shapes = (len(sizes), WIDTH), (WORDS, WIDTH), (WORDS,), (3, len(sizes))
    *inputs, upstream = (torch.randn(shape, generator=generator) for shape in shapes)

    plain = hidden, weight, bias = [own.double().requires_grad_() for own in inputs]
    logits = (hidden @ weight.T + bias) * projection.scale
    logits = (projection.cap * (logits / projection.cap).tanh() if projection.cap else logits) / 0.6
    chosen = logits[range(len(sizes)), targets]
    within = chosen - torch.stack([row[own].logsumexp(0) for row, own in zip(logits, sets, strict=True)])
    entropies = torch.distributions.Categorical(logits=logits).entropy()
    expected = (within, entropies, chosen - logits.logsumexp(1))[: 1 + 2 * whole]
    expected += torch.autograd.grad(expected, plain, tuple(upstream.double())[: len(expected)])

    ours = hidden, weight, bias = [torch.nn.Parameter(own.to(DEVICE)) for own in inputs]
    actual = Head(weight, bias, projection)(hidden, targets.to(DEVICE), 0.6, mask, whole)[: 1 + 2 * whole]
    actual += torch.autograd.grad(actual, ours, tuple(upstream.to(DEVICE))[: len(actual)])
    for got, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(got.cpu().double(), wanted, atol=2e-4, rtol=1e-4)
