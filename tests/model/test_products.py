"""oneDNN's products, which only some processors are given, against fp64."""

import copy

import pytest
import torch
from torch import nn

from pepo_rl.model import products
from pepo_rl.model.head import Head


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(products, "ONEDNN", True)
    torch.manual_seed(0)


@pytest.mark.parametrize("frozen", [False, True])
def test_linear_layers_and_their_gradients(frozen):
    ours = nn.Sequential(nn.Linear(67, 190), nn.Linear(190, 33, bias=False)).requires_grad_(not frozen)
    plain, inputs, upstream = (
        copy.deepcopy(ours).double(),
        torch.randn(2, 150, 134)[..., ::2],
        torch.randn(2, 150, 33),
    )
    products.replace_linears(ours)
    results = []
    for model, x in ((ours, inputs.requires_grad_()), (plain, inputs.detach().double().requires_grad_())):
        output, wanted = model(x), [x, *(p for p in model.parameters() if p.requires_grad)]
        results.append([output, *torch.autograd.grad(output, wanted, upstream.to(x.dtype))])
    assert type(ours[0]) is not nn.Linear
    torch.testing.assert_close(*results, check_dtype=False, rtol=1e-4, atol=1e-4)


def test_the_head_and_its_gradients():
    weight, hidden = nn.Parameter(torch.randn(500, 40) / 4), torch.randn(90, 40, requires_grad=True)
    targets = torch.randint(500, (90,))
    ours = Head(weight)(hidden, targets, 0.7)[0]
    plain = (hidden.double() @ weight.double().T / 0.7).log_softmax(1)[range(90), targets]
    results = [[own, *torch.autograd.grad(own.sum(), [hidden, weight])] for own in (ours, plain)]
    torch.testing.assert_close(*results, check_dtype=False, rtol=1e-4, atol=1e-4)
