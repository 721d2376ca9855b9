import pytest
from omegaconf import OmegaConf

from pepo_rl.config.reward import RewardConfig
from pepo_rl.errors import UserError


def test_it_is_a_structured_config():
    merged = OmegaConf.merge(OmegaConf.structured(RewardConfig), {"name": "custom", "function": "a.py:f"})
    assert OmegaConf.to_object(merged).spec == "a.py:f"
    assert RewardConfig(name="code").spec == "code"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"name": "maths"}, "one of math, code, custom"),
        ({"name": "custom"}, "needs reward.function"),
        ({"function": "a.py:f"}, "add reward=custom"),
        ({"name": "custom", "function": "math"}, "file.py:name"),
        ({"timeout": 0}, "reward.timeout"),
        ({"workers": 0}, "reward.workers"),
        ({"test_seconds": float("nan")}, "reward.test_seconds"),
        ({"memory_mib": 1}, "reward.memory_mib"),
        ({"max_error_share": 10}, "reward.max_error_share"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    with pytest.raises(UserError, match=cause):
        RewardConfig(**settings).check()
