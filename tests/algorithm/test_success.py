import random
from dataclasses import fields, replace

import pytest

from pepo_rl.algorithm.success import judged
from pepo_rl.config.reward import RewardConfig
from pepo_rl.records import SUM, Rollout, Verdict
from pepo_rl.rewards.parts import combined
from tests.reference import successes

BLANK = Rollout(**dict.fromkeys(field.name for field in fields(Rollout)))


def succeeded(scores, statuses=None):
    pairs = zip(scores, statuses or ["ok"] * len(scores), strict=True)
    return [r.succeeded() for r in judged([replace(BLANK, score=s, status=status) for s, status in pairs])]


def test_random_groups_agree_with_the_reference():
    draw = random.Random(0)
    for _ in range(500):
        values = draw.choice([(0, 1), (-1, 1), (0, 0.1), (0.1, 1.1), (-3, -2, -0.7), (0.7,), (1,)])
        scores = draw.choices(values, k=draw.randint(1, 9))
        assert succeeded(scores) == successes(scores)


def test_a_failure_is_no_success_and_a_missing_score_is_not_in_the_mean():
    assert succeeded([-1, -3, -3], ["ok", "ok", "error"]) == [True, False, False]
    assert succeeded([2, 3, 0], ["ok", "ok", "unscored"]) == [False, True, False]


@pytest.mark.parametrize(
    ("specs", "settings", "decider"),
    [
        (["my.py:tidy", "math"], {}, "math"),
        (["my.py:tidy", "math"], {"weights": [2, 1]}, "math"),
        (["my.py:tidy", "math"], {"success": "tidy"}, "tidy"),
        (["my.py:tidy", "my.py:right"], {"weights": [1, 2]}, "right"),
        (["my.py:tidy", "my.py:right"], {}, SUM),
        (["my.py:tidy", "my.py:right", "my.py:short"], {"weights": [2, 2, 1]}, SUM),
    ],
)
def test_which_score_tells_a_success(specs, settings, decider):
    config = RewardConfig("custom", specs, **settings)
    given = dict.fromkeys(config.parts, Verdict(1, "ok"))
    assert combined(config.parts, given, config.success).success_part == decider


def test_of_math_and_code_the_one_that_takes_the_row_tells_a_success():
    parts = RewardConfig("custom", ["math", "code"]).parts
    assert combined(parts, {parts[1]: Verdict(1, "ok")}, None).success_part == "code"
