"""A reward of 0.1 for the format alone must not read as success."""

import pytest

from pepo_launch.cli import main
from pepo_rl.evaluation.history import read_history
from pepo_rl.page.curves import charts
from pepo_rl.runs.folder import RunFolder


@pytest.fixture
def words(tmp_path):
    (tmp_path / "tidy.py").write_text(
        "def tidy(response, problem):\n    return sum(response.encode()) % 2 / 10\n"
    )
    return [
        f"reward.function={tmp_path / 'tidy.py'}:tidy",
        "data.eval=auto",
        "eval.temperature=1",
        "eval.samples=4",
    ]


@pytest.mark.parametrize("method", ["grpo", "pepo_all"])
def test_training_warns_once_and_reports_a_mean_reward(train, words, capsys, method):
    run = train(*words, f"method={method}")
    said, [_, after] = capsys.readouterr(), run.scores()
    assert said.err.count("not all 0 or 1") == 1 and "accuracy" not in said.out + said.err
    assert (
        f"mean reward {after['accuracy']:.3f} ±" in said.err and f"{after['accuracy']:.3f} after" in said.out
    )
    first = charts([[read_history(run)]], 10)[0]
    assert (first.title, first.share) == ("Mean reward on holdout", False)


def test_pass_at_k_is_shown_only_once_a_success_is_defined(train, words, tmp_path, capsys):
    run = train(*words)

    def evaluate(name, *more):
        capsys.readouterr()
        assert main(["eval", f"model.path={run.path}", f"run.dir={tmp_path / name}", *more]) == 0
        said = capsys.readouterr()
        return said, next(line.split() for line in said.out.splitlines() if line.startswith("holdout "))

    (said, without), (quiet, defined) = evaluate("a"), evaluate("b", "credit.success_threshold=0.5")
    assert "mean reward" in said.out and "pass@k needs credit.success_threshold" in said.out
    assert "not all 0 or 1" in said.err and "not all 0 or 1" not in quiet.err + quiet.out
    assert defined == [*without[:5], "0.00", without[5]]
    assert RunFolder(tmp_path / "b").scores()[0]["pass_at"]["4"] == 0
