from dataclasses import fields, replace
from itertools import combinations
from statistics import fmean

import pytest

from pepo_launch.settings.compose import load_config
from pepo_rl.evaluation.evaluator import protocol
from pepo_rl.evaluation.scores import pass_at_k, summarise
from pepo_rl.records import Rollout


def score(*problems, threshold=None):
    """None is a response with no score, and "long" one to a prompt that is too long."""
    blank = Rollout(**dict.fromkeys(field.name for field in fields(Rollout)))
    graded = replace(blank, response_ids=[1], status="ok", score=0, parts={}, outcomes=())
    others = {None: replace(graded, status="unscored"), "long": replace(graded, response_ids=[])}
    groups = [[others.get(s) or replace(graded, score=s) for s in group] for group in problems]
    return summarise("set", groups, [{}] * len(groups), threshold)


@pytest.mark.parametrize(
    ("problems", "threshold", "expected"),
    [
        ([[-1, 1], [-1, -1]], None, (True, 0.25, -0.5)),
        ([[-1, 1], [0, 0]], None, (False, 0, 0)),
        ([[0.5, 0], [0.5, 0.5]], None, (False, 0.375, 0.375)),
        ([[0.5, 0], [1, 0.5]], 0.5, (True, 0.25, 0.5)),
        ([[1, None], [None, None], [0, 1]], None, (True, 0.75, 0.75)),
        ([[-1, 1], ["long", "long"]], None, (True, 0.25, 0)),
        ([[-1, -1], ["long", "long"]], -2, (True, 0.5, -0.5)),
        ([["long"]], None, (True, 0, 0)),
    ],
)
def test_when_there_is_an_accuracy(problems, threshold, expected):
    result = score(*problems, threshold=threshold)
    assert (result.binary, result.accuracy, result.mean_score) == expected
    assert result.pass_at.get("1") == (result.accuracy if result.binary else None)


def test_one_success_in_eight_is_a_certain_pass_at_8():
    assert score([0, 0, 0, 1, 0, 0, 0, 0]).pass_at == {"1": 0.125, "2": 0.25, "4": 0.5, "8": 1.0}


@pytest.mark.parametrize("correct", range(7))
def test_pass_at_k_is_the_share_of_subsets_with_a_success(correct):
    for k in range(1, 7):
        subsets = combinations([1] * correct + [0] * (6 - correct), k)
        assert pass_at_k(6, correct, k) == pytest.approx(fmean(map(any, subsets)))


@pytest.mark.parametrize(
    "name, words, expected",
    [
        ("math500", "", (1, 0.6, 0.6, 20)),
        ("aime24", "", (16, 0.6, 0.6, 20)),
        ("aime24", "eval.temperature=0", (1, 0, 0.6, 20)),
        ("livecodebench", "", (1, 0.2, 0.95, 0)),
        ("livecodebench", "eval.samples=4 eval.temperature=1 eval.top_p=0.5", (4, 1, 0.5, 0)),
    ],
)
def test_each_set_has_its_protocol_and_the_eval_keys_change_it(name, words, expected):
    samples, sampling = protocol(name, load_config(["recipe=paper", "rollout.top_k=20", *words.split()]))
    assert (samples, sampling.temperature, sampling.top_p, sampling.top_k) == expected


def test_error_bars_count_problems_not_samples():
    once, often = (score(*([s] * samples for s in (1, 0, 0, 0))) for samples in (1, 16))
    assert once.standard_error == often.standard_error == 0.25
    assert score([1, 0]).standard_error is None
