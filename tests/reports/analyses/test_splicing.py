"""The intervention's decoding on real engines, against plain transformers taken one token at a time."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from pepo_launch.jobs.inputs import load_inputs, resolve_placement
from pepo_launch.settings.compose import load_config
from pepo_rl.records import Request, Sampling
from pepo_rl.reports.analyses import splicing
from pepo_rl.reports.analyses.splicing import Criterion, Splicer
from pepo_workers.cluster.pools import open_engine_pools
from tests.tiny import plain_scores, tiny_model

STOPS = (68, 132, 146)  # so that each model ends some responses, one of them at its first token
PROMPTS = [np.array(ids, np.int32) for ids in ([1, 2, 3], [9, 8], [40, 41, 42, 43], [77])]
LIMIT, STRIDE = 20, 4
BY_H, BY_E = Criterion("H", 7, 1.0), Criterion("e", 7, 0.5)


@pytest.fixture(scope="module")
def models():
    """A base model, and a checkpoint that often agrees with it."""
    base = tiny_model(tied=False, num_hidden_layers=1).requires_grad_(False)
    checkpoint = copy.deepcopy(base)
    checkpoint.lm_head.weight += 0.05 * torch.randn_like(checkpoint.lm_head.weight)
    return base, checkpoint


@pytest.fixture(autouse=True)
def short_drafts(monkeypatch):
    monkeypatch.setattr(splicing, "_STRIDE", STRIDE)


@pytest.fixture(scope="module")
def pools(models, tiny_run, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("pools")
    config, placement = resolve_placement(load_config(tiny_run(tmp_path, "data.eval=auto")), trains=False)
    spec = replace(load_inputs(config, placement).engine_spec, stop_ids=STOPS, max_length=50)
    for index, model in enumerate(models):
        model.save_pretrained(tmp_path / str(index))
    specs = [replace(spec, path=str(tmp_path / str(index))) for index in range(2)]
    with open_engine_pools(config, placement, specs, tmp_path / "logs") as pools:
        yield pools


def spliced(pools, criterion, threshold, temperature=0.0, samples=1, at_once=3, limit=LIMIT):
    splicer, sampling = Splicer(*pools, criterion, threshold, at_once), Sampling(limit, temperature)
    requests = [Request(i, p, tuple(range(9 * i, 9 * i + samples)), sampling) for i, p in enumerate(PROMPTS)]
    return splicer, [completion for future in splicer.submit(requests) for completion in future.result()]


def greedy(model, ids, count):
    tokens, entropies = [], []
    while len(tokens) < count and not set(tokens) & set(STOPS):
        logits = model(torch.tensor([[*ids, *tokens]])).logits[0, -1].double()
        tokens.append(int(logits.argmax()))
        entropies.append(float(torch.distributions.Categorical(logits=logits).entropy()))
    return tokens, entropies


def token_by_token(models, prompt, criterion, threshold):
    (base, checkpoint), tokens, entropies, replaced = models, [], [], 0
    while len(tokens) < LIMIT and not set(tokens) & set(STOPS):
        place, ids = len(tokens), [*prompt, *tokens]
        ahead, their_entropies = greedy(base, ids, min(4 if criterion is BY_E else 1, LIMIT - place))
        window = np.exp(np.pad(entropies + their_entropies, 3, "reflect")[place : place + 7] / 0.5)
        chosen = (window[3] / window.sum() if criterion is BY_E else their_entropies[0]) >= threshold
        tokens += greedy(checkpoint, ids, 1)[0] if chosen else ahead[:1]
        entropies.append(their_entropies[0])
        replaced += chosen
    return tokens, replaced


def test_none_of_the_positions_is_the_base_model_and_all_of_them_the_checkpoint(models, pools):
    plain = [[greedy(model, prompt.tolist(), LIMIT)[0] for prompt in PROMPTS] for model in models]
    assert all(one != other for one, other in zip(*plain, strict=True))
    assert all({len(tokens) == LIMIT for tokens in own} == {True, False} for own in plain)
    for criterion in (BY_H, BY_E):
        for share, threshold in enumerate((np.inf, -np.inf)):
            splicer, written = spliced(pools, criterion, threshold)
            assert [completion.response_ids.tolist() for completion in written] == plain[share]
            endings = ["stop" if tokens[-1] in STOPS else "length" for tokens in plain[share]]
            assert [completion.finish_reason for completion in written] == endings
            assert splicer.replaced == share * sum(map(len, plain[share]))


def test_some_of_the_positions_is_what_a_fresh_look_ahead_at_each_gives(models, pools):
    plain = spliced(pools, BY_H, np.inf)[1]
    for criterion in (BY_H, BY_E):
        threshold = np.quantile(np.concatenate([criterion.scores(c.entropies) for c in plain]), 0.7) + 1e-4
        splicer, written = spliced(pools, criterion, threshold)
        tokens, replaced = zip(
            *(token_by_token(models, p.tolist(), criterion, threshold) for p in PROMPTS), strict=True
        )
        assert [completion.response_ids.tolist() for completion in written] == list(tokens)
        assert 0 < splicer.changed < splicer.replaced == sum(replaced)


def test_sampled_tokens_follow_the_base_model_at_none_and_the_checkpoint_at_all(models, pools):
    for own, threshold in enumerate((np.inf, -np.inf)):
        _, written = spliced(pools, BY_H, threshold, temperature=0.3, samples=9, at_once=40, limit=10)
        for index, model in enumerate(models):
            scores = [
                plain_scores(model, PROMPTS[i // 9], c.response_ids, 0.3, 0.3) for i, c in enumerate(written)
            ]
            # Under the model that sampled a token, its logprob is minus the entropy on average.
            surplus = torch.cat([logprobs + entropies for logprobs, entropies in scores])
            assert (abs(surplus.mean()) < 3 * surplus.std() / len(surplus) ** 0.5) == (index == own)


class Watched:
    def __init__(self, engines):
        self.engines, self.batches = engines, []

    def submit(self, requests):
        self.batches.append([request.sampling.max_new_tokens for request in requests])
        return self.engines.submit(requests)


def test_requests_are_batched_and_a_change_costs_a_bounded_draft(pools):
    base, checkpoint = map(Watched, pools)
    splicer, written = spliced((base, checkpoint), BY_E, 0.16, at_once=3, limit=40)
    assert splicer.changed and len(base.batches[0]) == max(map(len, base.batches + checkpoint.batches)) == 3
    kept = sum(len(completion.response_ids) for completion in written)
    assert sum(map(sum, base.batches)) <= kept + (3 + STRIDE) * (splicer.changed + len(written))
    assert sum(map(sum, checkpoint.batches)) == splicer.replaced
