"""Checks against fp64 torch, shared by the plain path, Triton's interpreter and a GPU."""

import torch
from torch.distributions import Categorical

from pepo_rl.model.head import Head


def check_token_stats(function, dtype, words, entropy_temperature, device="cpu"):
    torch.manual_seed(0)
    logits = (4 * torch.randn(5, words + 3) + 10).to(device, dtype)[:, 2:-1]
    logits[1, : words // 2] = -torch.inf
    logits[2, ::3] = torch.finfo(dtype).min
    logits[3, :-1] = -torch.inf
    temperatures = torch.tensor([0.0, 0.6, 1.3, 0.6, 0.3], device=device)
    before, exact = logits.clone(), logits.double()
    actual = function(logits, temperatures, entropy_temperature)
    expected = (
        Categorical(logits=exact / entropy_temperature).entropy().float(),
        (exact / temperatures.new_tensor([1.0, 0.6, 1.3, 0.6, 0.3])[:, None]).logsumexp(1).float(),
    )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-6)
    assert torch.equal(logits, before)


def check_head(dtype, tokens, words, device="cpu"):
    torch.manual_seed(0)
    # Small integers keep the logits exact in bf16, so what is measured is the head's own error.
    hidden, weight = torch.randint(-2, 3, (tokens, 16)) / 2, torch.randint(-2, 3, (words, 16)) / 1
    targets = torch.randint(words, (tokens,))
    targets[:3] = torch.tensor([0, words - 1, (weight @ hidden[2]).argmax()])
    upstream = torch.randn(2, tokens)

    def whole(precision):
        """Logprobs, entropies and both gradients, from all the logits at once and an fp64 softmax."""
        inputs = [x.to(precision, copy=True).requires_grad_() for x in (hidden, weight)]
        distribution = Categorical(logits=(inputs[0] @ inputs[1].T).double() / 0.6)
        outputs = distribution.log_prob(targets), distribution.entropy()
        return outputs + torch.autograd.grad(outputs, inputs, tuple(upstream))

    states = hidden.to(device, dtype, copy=True).requires_grad_()
    head = Head(torch.nn.Parameter(weight.to(device, dtype)))
    actual = head(states, targets.to(device), 0.6)[:2]
    actual += torch.autograd.grad(actual, (states, head.weight), tuple(upstream.to(device)))
    for got, rounded, exact in zip(actual, whole(dtype), whole(torch.float64), strict=True):
        unavoidable = (rounded - exact).norm()  # what this dtype's matrix products lose anyway
        assert (got.cpu() - exact).norm() < 1e-5 * exact.norm() + 1.5 * unavoidable
