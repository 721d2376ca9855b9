import json
import os
import shutil

import pytest

from pepo_rl.config.reward import RewardConfig
from pepo_rl.data.gym import entries
from pepo_rl.records import Problem, Prompt
from pepo_rl.rewards.pool import RewardPool
from tests.reference import saved_rows

pytestmark = pytest.mark.skipif(
    not (shutil.which("bwrap") or os.environ.get("CI")), reason="bubblewrap is not installed"
)


@pytest.fixture(scope="module")
def grade():
    def verdict(task, response):
        [row] = map(json.loads, entries(task, range(1)))
        prompt = Prompt(Problem("1", [], row["answer"], row), None, 0, task, "gym")
        return pool.submit(prompt, response.replace("GOLD", row["answer"]), False).result()

    with RewardPool(RewardConfig(workers=1)) as pool:
        yield verdict


@pytest.mark.parametrize("task", ["chain_sum", "countdown", "spiral_matrix", "game_of_life_halting", "rearc"])
def test_only_a_full_score_pays(grade, task):
    responses = (
        "<answer>1</answer> No: <answer>\nGOLD </answer>",
        "\\boxed{GOLD}",
        "<answer>5 or GOLD</answer>",
    )
    assert [grade(task, response).score for response in responses] == [1, 1, 0]


def test_partial_credit_is_only_logged(grade):
    verdict = grade("gcd", "<answer>GOLD!</answer>")
    assert verdict.score == 0 < verdict.parts["gym_score"] < 1


def test_an_answer_that_is_run_reaches_neither_the_files_nor_the_next_answer(grade, tmp_path):
    patch = "setattr(__import__('reasoning_gym').algorithmic.SpiralMatrixDataset, 'score_answer', None)"
    for code in (f"open({str(tmp_path / 'made')!r}, 'w')", patch, "__import__('os')._exit(0)"):
        assert grade("spiral_matrix", f"<answer>{code}</answer>").score == 0
    assert grade("spiral_matrix", "GOLD").score == 1 and not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.long
def test_a_task_trains_by_its_name(train, capsys):
    words = "reward=math", "reward.function=null", "data.instruction=null", "data.eval=auto", "data.holdout=4"
    run = train("data.train=gym:chain_sum", *words, status=1)  # a random model is never right
    assert {(row["source"], row["score"]) for row in saved_rows(run, 1)} == {("chain_sum", 0)}
    assert "reward_part/gym_score" in run.metrics()[0] and not run.metrics()[0]["verifier_errors"]
    train("data.train=gym:chainsum", *words, name="other", status=2)
    assert "did you mean chain_sum?" in capsys.readouterr().err
