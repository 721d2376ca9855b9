import pytest

from pepo_rl.config.schema import Config, ModelConfig
from pepo_rl.errors import RunError
from pepo_rl.training.mismatch import check_mismatch
from pepo_workers.engines.transformers.engine import TransformersEngine


@pytest.mark.parametrize(("wrong_calls", "stopped"), [(1, False), (1000, True)])
def test_one_bad_probe_stops_a_run_only_if_more_tokens_agree(
    train, workshop, monkeypatch, wrong_calls, stopped, capsys
):
    score, calls = TransformersEngine.score, []

    def noisy(*args):
        calls.append(None)
        return score(*args) + 0.3 * (len(calls) <= wrong_calls)

    monkeypatch.setattr(TransformersEngine, "score", noisy)
    train(
        "model.dtype=bf16", f"reward.function={workshop}/rewards.py:constant", status=1
    )  # it makes no update
    assert len(calls) > 10 and ("logprobs differ" in capsys.readouterr().err) == stopped


def test_in_bf16_a_few_tokens_must_differ_by_more_than_many():
    bf16, fp32 = (Config(model=ModelConfig(dtype=dtype)) for dtype in ("bf16", "fp32"))
    check_mismatch(0.3, 4, bf16, 1)
    for arguments in ((0.11, 256, bf16), (1.0, 4, bf16), (float("nan"), 4, bf16), (0.006, 4, fp32)):
        with pytest.raises(RunError, match="logprobs differ"):
            check_mismatch(*arguments, 1)
