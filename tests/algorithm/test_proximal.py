import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pepo_rl import proximal_entropy, proximal_weights
from tests.reference import proximal_c, proximal_e

VECTORS = json.loads(Path(__file__).with_name("credit_vectors.json").read_text())


@pytest.mark.parametrize("case", VECTORS["proximal"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_expected_values(case, dtype):
    entropies = torch.tensor(case["entropies"], dtype=dtype)
    assert_allclose(proximal_entropy(entropies, window=case["window"], tau=case["tau"]), case["e"], rtol=1e-6)
    assert_allclose(proximal_weights(entropies, window=case["window"], tau=case["tau"]), case["c"], rtol=1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_properties(seed):
    random = np.random.default_rng(seed)
    window, tau = 2 * int(random.integers(0, 60)) + 1, float(random.choice([0.01, 0.05, 0.5, 1, 2]))
    entropies = torch.from_numpy(random.uniform(0, 13, random.choice([1, 2, 3, window, window + 1, 300])))
    weights = proximal_weights(entropies, window=window, tau=tau)
    with np.errstate(over="ignore"):
        assert_allclose(weights, proximal_c(entropies.numpy(), window, tau), rtol=1e-9, atol=1e-290)
    assert float(weights.sum()) == pytest.approx(len(entropies))
    assert_allclose(proximal_weights(entropies + 3, window=window, tau=tau), weights, rtol=1e-9, atol=1e-290)
    assert_allclose(proximal_weights(torch.full_like(entropies, 0.7), window=window, tau=tau), 1)
    assert_allclose(proximal_weights(entropies, window=1, tau=tau), 1)


def test_a_linear_trend_is_invisible_away_from_the_ends():
    e = proximal_entropy(torch.linspace(0, 5, 400, dtype=torch.float64))
    assert_allclose(e[50:-50], float(e[200]))
    assert e[0] < 0.9 * e[200] < e[-1]


def test_a_spike_does_not_cancel_the_windows_after_it():
    entropies = np.random.default_rng(0).uniform(0, 0.1, 100_000)
    entropies[::997] = 13
    e = proximal_entropy(torch.from_numpy(entropies), tau=0.05)
    assert_allclose(e, proximal_e(entropies, 101, 0.05), rtol=1e-9)


@pytest.mark.parametrize("mask_type", [torch.bool, torch.long, torch.float32])
def test_a_window_sees_only_its_own_response(mask_type):
    spans = [(0, 30), (7, 19), (29, 30), (0, 0), (12, 30)]
    entropies, mask = torch.full((5, 30), torch.nan), torch.zeros(5, 30, dtype=mask_type)
    expected = np.zeros((5, 30))
    for row, (start, stop) in enumerate(spans):
        entropies[row, start:stop] = torch.rand(stop - start, generator=torch.manual_seed(row))
        mask[row, start:stop] = 1
        if stop:
            expected[row, start:stop] = proximal_c(entropies[row, start:stop].double().numpy(), 9)
    assert_allclose(proximal_weights(entropies, mask, window=9), expected, rtol=1e-6)


def test_low_precision_is_widened_and_no_gradient_flows():
    weights = proximal_weights(torch.rand(9, dtype=torch.bfloat16, requires_grad=True))
    assert weights.dtype == torch.float32 and not weights.requires_grad
    assert proximal_weights(torch.empty(2, 0), torch.empty(2, 0)).shape == (2, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"window": 100}, "odd"),
        ({"window": -1}, "odd"),
        ({"tau": 0}, "tau"),
        ({"mask": torch.tensor([1, 0, 1])}, "contiguous"),
        ({"mask": torch.ones(2)}, "mask is"),
        ({"entropies": torch.ones(1, 1, 3)}, r"\[B, T\]"),
        ({"entropies": torch.tensor([0, torch.nan])}, "finite"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        proximal_weights(**{"entropies": torch.ones(3)} | arguments)


def test_it_needs_torch_alone_and_only_when_used():
    program = """
import sys, pepo_rl, pepo_launch.cli
assert not {"torch", "numpy"} & set(sys.modules)
pepo_rl.proximal_weights
assert not {"transformers", "ray", "vllm", "deepspeed", "hydra", "pyarrow"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
