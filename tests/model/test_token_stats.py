import pytest
import torch

from pepo_rl.model.token_stats import token_stats
from tests.model.logit_checks import check_token_stats


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(("words", "entropy_temperature"), [(272, 1.0), (49_152, 0.6), (151_936, 1.3)])
def test_matches_fp64(dtype, words, entropy_temperature):
    check_token_stats(token_stats, dtype, words, entropy_temperature)


def test_nan_shows_in_its_own_row_only():
    logits = torch.zeros(3, 10)
    logits[1, 4] = torch.nan
    for result in token_stats(logits, torch.ones(3), 1.0):
        assert result.isnan().tolist() == [False, True, False]


def test_an_empty_batch():
    assert [x.shape for x in token_stats(torch.zeros(0, 10), torch.ones(0), 1.0)] == [(0,), (0,)]
