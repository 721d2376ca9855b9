import numpy as np
import pytest
import torch

from pepo_rl.records import LARGEST_SET, Sampling
from pepo_workers.engines.sampling import sample
from pepo_workers.specs import EngineSpec
from tests.reference import nucleus


def spec(**settings):
    return EngineSpec("transformers", "", "fp32", "cpu", (), 1, 0.8, 1, 1, 0, 0, False, **settings)


def plain_token(logits, sampling, uniform):
    """Sorts the whole row where it must, in float64. Also says how near the draw fell to another token."""
    if sampling.temperature == 0:
        return int(logits.argmax()), 1.0
    weights, order = (logits.double() / sampling.temperature).softmax(0).numpy(), np.arange(len(logits))
    if sampling.top_k or sampling.top_p < 1:
        order = np.argsort(-weights)[: sampling.top_k or None]
        reached = np.cumsum(weights[order]) / weights[order].sum()
        order = order[: 1 + np.searchsorted(reached, sampling.top_p)]
    edges = np.cumsum(weights[order]) / weights[order].sum()
    return order[np.searchsorted(edges, uniform, "right")], np.abs(edges - uniform).min()


@pytest.mark.parametrize("words", [20, 128, 1000, 3001])
@pytest.mark.parametrize("spread", [0.3, 6])  # a flat row needs most of the vocabulary to reach top-p
def test_a_mixed_batch_gives_each_row_what_a_full_sort_gives_it(words, spread):
    random = np.random.default_rng(words)
    kinds = [(0, 1, 0), (0.6, 1, 0), (0.6, 0.6, 0), (1.3, 0.95, 0), (1, 1, 7), (0.8, 0.5, 40), (0.01, 0.6, 0)]
    samplings = [Sampling(1, *kinds[kind]) for kind in random.integers(len(kinds), size=200)]
    logits = torch.tensor(spread * random.normal(size=(200, words)), dtype=torch.float32)
    logits[:, -3:] = -torch.inf
    uniforms, before = random.random(200), logits.clone()
    tokens, (floats, integers) = sample(logits, samplings, uniforms.tolist(), spec(masks=True), 3)
    (logprobs, entropies, within), (versions, sizes) = floats.T, integers[:, :2].T
    assert (versions == 3).all() and (sizes == 0).any() and sizes.max() <= LARGEST_SET
    for at, sampling in enumerate(samplings):
        own, cuts = (
            (logits[at, None].double() / (sampling.temperature or 1)).log_softmax(1),
            sampling.top_p < 1,
        )
        kept = nucleus(own, sampling.top_p, sampling.top_k)[0].nonzero()[:, 0]
        if (cuts or sampling.top_k) and len(kept) <= LARGEST_SET:
            assert sorted(integers[at, 2:][: sizes[at]].tolist()) == kept.tolist()
            assert abs(within[at] - (own[0, tokens[at]] - own[0, kept].logsumexp(0))) < 1e-3
        else:
            assert sizes[at] == 0 and within[at] == logprobs[at]
    assert logits.equal(before)
    expected, margins = np.array(
        [plain_token(*row) for row in zip(logits, samplings, uniforms, strict=True)]
    ).T
    clear = margins > 1e-6
    assert clear.mean() > 0.9 and (tokens.numpy() == expected)[clear].all()
    temperatures = torch.tensor([sampling.temperature or 1 for sampling in samplings]).double()
    plain = (logits / temperatures[:, None]).log_softmax(1).gather(1, tokens[:, None])[:, 0]
    torch.testing.assert_close(logprobs.double(), plain, atol=1e-3, rtol=0)
    torch.testing.assert_close(entropies, torch.distributions.Categorical(logits=logits / 0.8).entropy())


@pytest.mark.parametrize("top_p", [0.6, 1.0])
@pytest.mark.parametrize("uniform", [0.0, np.nextafter(1, 0)])
def test_the_extreme_draws_never_give_an_impossible_token(top_p, uniform):
    logits = torch.full((50, 300), -torch.inf)
    logits[:, 130:140] = torch.randn(50, 10, generator=torch.manual_seed(0))
    tokens, *_ = sample(logits, 50 * [Sampling(1, 0.7, top_p)], 50 * [uniform], spec(), 0)
    assert ((tokens >= 130) & (tokens < 140)).all()
