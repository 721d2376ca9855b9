"""A reward that raises must not be rewarded, nor pass for a score."""

import json

import pytest

from pepo_launch.cli import main
from tests.folders import score_lines
from tests.reference import assert_matches_plain_torch, saved_rows

REWARDS = """
def signed(response, problem):
    kind = sum(response.encode()) % 5
    if kind == 0:
        raise KeyError("no such key")
    return 1 if kind == 1 else -1

def mostly_broken(response, problem):
    if problem.get_it == "no" and int(problem.answer) % 32:
        raise KeyError("no such key")
    return sum(response.encode()) % 2
"""


@pytest.fixture
def rewards(tmp_path):
    (tmp_path / "failing.py").write_text(REWARDS)
    return lambda name: f"reward.function={tmp_path / 'failing.py'}:{name}"


def test_a_failure_never_outranks_a_graded_response_and_is_warned_of_once(train, rewards, capsys):
    run = train(rewards("signed"), "reward.max_error_share=1", "data.eval=auto", "eval.temperature=1")
    rows = saved_rows(run, 1)
    failed = [row for row in rows if row["status"] == "error"]
    assert len(failed) > 2 and any(row["score"] == -1 for row in failed)
    for row in failed:
        graded = [r for r in rows if r["group"] == row["group"] and r["status"] == "ok"]
        assert row["score"] == row["reward"] == min(0, *(r["score"] for r in graded))
        assert row["advantage"] <= min(0, *(r["advantage"] for r in graded))
    assert_matches_plain_torch(run)
    samples = [json.loads(line) for path in run.path.glob("eval/*/*.jsonl") for line in path.open()]
    assert {sample["score"] for sample in samples if sample["status"] == "error"} == {-1}
    assert capsys.readouterr().err.count("the reward failed on problem") == 1


def test_an_evaluation_that_mostly_failed_has_no_score(train, tiny_run, rewards, tmp_path, capsys):
    for name, get_it in (("train", "yes"), ("good", "yes"), ("bad", "no")):
        rows = [{"question": f"{name} {i}", "answer": 8 * i, "get_it": get_it} for i in range(12)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = [rewards("mostly_broken"), f"data.train={tmp_path}/train.jsonl"]
    words += [f"data.eval=[{tmp_path}/good.jsonl,{tmp_path}/bad.jsonl]"]
    message = "bad has no score, as the reward failed on 9 of "
    assert main(["eval", *tiny_run(tmp_path / "scored", *words)]) == 1
    assert message in capsys.readouterr().err
    assert not score_lines(train(*words, status=1))
    run = train(*words, "reward.max_error_share=1")
    assert [score["name"] for score in score_lines(run)] == [
        "good",
        "good",
    ] and message in capsys.readouterr().err
