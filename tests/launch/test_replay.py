import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from pepo_launch.cli import main
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.rollouts import write_rollouts
from tests.folders import run_json

RULES = """
def scaled(rollout, advantage, by=1.0):
    return [by * advantage] * len(rollout.entropies)

def short(rollout, advantage):
    return [advantage]
"""


@pytest.fixture(scope="module")
def run(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replayed")
    (folder / "rules.py").write_text(RULES)
    assert main(["train", *tiny_run(folder / "run", "run.steps=2", "checkpoint.every=0")]) == 0
    shutil.rmtree(folder / "run" / "model")
    return folder / "run"


def replay(capsys, run, *words, status=0):
    assert main(["replay", str(run), *words]) == status
    return " ".join("".join(capsys.readouterr()).split())


def test_the_rule_that_ran_gives_what_was_saved(run, capsys):
    assert "Step 2, 32 rollouts" in (text := replay(capsys, run))
    assert text.endswith("are the same.")
    assert replay(capsys, run, "method=pepo").endswith("are the same.")  # the run's window of 5 is kept
    assert "tokens changed" in replay(capsys, run, "credit.window=7")


@pytest.mark.parametrize("by", [1.0, -2.0])
def test_the_difference_matches_the_saved_file(run, capsys, by):
    rows = pq.read_table(run / "rollouts" / "step-000001.parquet").to_pylist()
    old = np.concatenate([row["token_advantages"] for row in rows])
    new = np.concatenate([[by * row["advantage"]] * len(row["response_ids"]) for row in rows])
    custom = ["credit=custom", f"credit.function={run.parent / 'rules.py'}:scaled", f"credit.args.by={by}"]
    text = replay(capsys, run, "--step", "1", *(["method=grpo"] if by == 1 else custom))
    assert f"tokens changed {(abs(new - old) > 1e-5).sum()} of {len(old)}" in text
    assert f"signs reversed {(new * old < 0).sum()} " in text
    assert f"largest |difference| {abs(new - old).max():.4g}" in text
    assert f"mean |Â| {abs(old).mean():.4g} {abs(new).mean():.4g}" in text


def test_a_rule_that_changed_after_the_step_is_not_said_to_have_run(run, capsys, tmp_path):
    folder = RunFolder(shutil.copytree(run, tmp_path / "run"))
    change = {"after_step": 1, "name": "credit.name", "was": "uniform", "now": "proximal"}
    folder.run_file.write_text(json.dumps(run_json(folder) | {"changes": [change]}))
    text = replay(capsys, folder.path, "--step=1")
    assert "Ran: uniform. Replayed: proximal." in text and "credit.name was uniform at step 1" in text
    assert "Ran: proximal. Replayed: proximal." in replay(capsys, folder.path, "--step=2")


def test_a_file_with_no_rollouts_is_named(run, capsys, tmp_path):
    file = RunFolder(shutil.copytree(run, tmp_path / "run")).rollouts_file(2)
    write_rollouts(file, [])
    assert f"{file} holds no rollouts" in replay(capsys, tmp_path / "run", status=2)


def test_mistakes_are_named(run, capsys):
    short = ["credit=custom", f"credit.function={run.parent / 'rules.py'}:short"]
    assert "no rollouts of step 9; it has 1, 2" in replay(capsys, run, "--step=9", status=2)
    assert "learner.lr would change nothing" in replay(capsys, run, "learner.lr=1", status=2)
    assert "another advantage" in replay(capsys, run, "method=pespo", status=2)
    assert "wrong length" in replay(capsys, run, *short, status=2)
    assert "not a run folder" in replay(capsys, run.parent, status=2)
