import pytest

from pepo_rl.errors import RunError
from pepo_rl.records import Verdict
from pepo_rl.rewards.health import VerdictWatch
from pepo_rl.rewards.settings import RewardConfig

WRONG, CUT = Verdict(0, "ok"), Verdict(0, "truncated")
ERROR, TIMEOUT = Verdict(0, "error", "KeyError: 'level'"), Verdict(0, "timeout")


def stops_at(steps, **settings):
    watch = VerdictWatch(RewardConfig(**settings))
    for number, step in enumerate(steps, 1):
        try:
            watch.observe(iter(step))
        except RunError:
            return number
    return None


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([[ERROR] * 2], 1),
        ([[ERROR] * 2 + [CUT] * 100], 1),
        ([[], [CUT] * 8, [WRONG] * 8], None),
        ([[TIMEOUT, WRONG]] + [[WRONG] * 2] * 200, None),
        ([[WRONG] * 8, [ERROR] * 16] + [[WRONG] * 8] * 50, None),
        ([[WRONG] * 900 + [ERROR] * 100, [WRONG] * 8], None),
        ([[WRONG] * 899 + [ERROR] * 50 + [TIMEOUT] * 51], 1),
        ([[WRONG] * 8] * 100 + [[ERROR] * 8] * 9, 104),
        ([[WRONG, TIMEOUT]] * 100, 26),
    ],
)
def test_when_a_run_stops(steps, expected):
    assert stops_at(steps) == expected


def test_the_limit_is_a_setting():
    assert stops_at([[ERROR] * 500], max_error_share=1) is None
    assert stops_at([[WRONG] * 500, [WRONG, TIMEOUT]], max_error_share=0) == 2


def test_the_message_says_what_failed():
    with pytest.raises(RunError, match=r"4 of the last 4.*reward.max_error_share.*KeyError: 'level'"):
        VerdictWatch(RewardConfig()).observe([ERROR] * 4)
