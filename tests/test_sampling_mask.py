"""Whole runs under top-p and top-k."""

import numpy as np
import pytest
import torch

from pepo_launch.settings.compose import load_config
from pepo_rl.model.head import Head
from pepo_rl.records import Sampling
from pepo_workers.engines.sampling import sample
from pepo_workers.engines.trace import Trace
from tests.reference import assert_matches_plain_torch, load, sampling_error, saved_rows
from tests.workers.test_sampling import spec

NARROW = ["rollout.temperature=0.15", "rollout.top_p=0.6", "rollout.group_size=4"]


@pytest.mark.parametrize(
    "words",
    [
        "run.steps=2",
        "loss.sampling_mask=false",
        "rollout.top_p=1 rollout.top_k=3 loss.anchor=learner loss.objective=gspo method=top_entropy",
        "loss.kl=0.5 loss.entropy_bonus=0.2 learner.zero_stage=3",
        "loss.function={workshop}/losses.py:everything loss.args.scale=0.1 learner.lora_rank=2",
        "teacher.path={teacher}",
    ],
)
def test_the_gradient_is_plain_torchs(train, workshop, teacher, words):
    extra = words.format(workshop=workshop, teacher=teacher).split()
    run = train(*NARROW, "learner.updates_per_step=2", "learner.lr=1e-4", *extra)
    assert_matches_plain_torch(run)
    assert sampling_error(load(workshop / "model"), saved_rows(run, 1), 0.15).max() < 1e-3
    line = run.metrics()[0]
    assert line["logprob_mismatch"] < 1e-4 and ("tokens_alone" in line) == ("mask=false" not in words)
    if words == "run.steps=2":
        assert 0.05 < line["tokens_alone"] < 0.95 and line["tokens_unmasked"] == 0 and line["mfu"] > 0


@pytest.mark.parametrize("masks", [True, False])
def test_only_under_the_mask_has_a_constant_advantage_a_mean_gradient_of_0(masks):
    """The draws are evenly spaced, so their mean is the expectation."""
    generator, count = torch.Generator().manual_seed(0), 4000
    hidden, weight = torch.randn(1, 8, generator=generator), torch.randn(300, 8, generator=generator) / 2
    logits, uniforms = (hidden @ weight.T).expand(count, -1), (np.arange(count) + 0.5) / count
    tokens, report = sample(logits, count * [Sampling(1, 0.6, 0.6)], uniforms, spec(masks=masks), 0)
    trace, head = Trace(), Head(torch.nn.Parameter(weight))
    for row in zip(*(own.numpy() for own in report), strict=True):
        trace.append(*row)
    mask = trace.completion(tokens.tolist(), "stop").mask
    head(hidden.expand(count, -1), tokens, 0.6, mask)[0].mean().backward()
    assert head.weight.grad.norm() < 0.005 if masks else head.weight.grad.norm() > 0.3


@pytest.mark.parametrize(
    ("words", "masks"),
    [
        ("recipe=quickstart rollout.top_p=0.9", True),
        ("data.train=a.csv rollout.top_k=20", True),
        ("recipe=general", False),
        ("recipe=general rollout.top_p=0.9 method=sft", False),
        ("recipe=qwen3_4b", False),
        ("recipe=single_stream loss.sampling_mask=true", True),
    ],
)
def test_it_is_on_wherever_the_sampler_cuts_but_in_the_papers_recipes(words, masks):
    assert load_config(words.split()).masks_sampling == masks


def test_a_sampler_that_leaves_no_choice_is_refused(train, capsys):
    train("rollout.top_k=1", status=2)
    assert "nothing would be learned" in capsys.readouterr().err
