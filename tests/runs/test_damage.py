"""Run folders whose files were cut short or lost."""

import json
import shutil

import pytest

from pepo_launch.cli import main
from pepo_rl.runs.folder import RunFolder
from tests.folders import run_json, score_lines
from tests.reference import assert_matches_plain_torch

SHORT = "rollout.max_new_tokens=4"


def test_a_finished_run_with_no_checkpoint_and_no_metrics_is_not_overwritten(train, capsys):
    words = [SHORT, "checkpoint.every=0", "checkpoint.final=false"]
    run = train(*words)
    run.metrics_file.write_text("")
    model = (run.model / "model.safetensors").read_bytes()
    train(*words, "seed=1", status=2)
    assert "seed was 0" in capsys.readouterr().err
    train(*words)
    said = capsys.readouterr().err
    assert "finished already" in said and "metrics.jsonl has lost lines, the first of them for step 1" in said
    assert (run.model / "model.safetensors").read_bytes() == model


@pytest.mark.parametrize(("lost", "absent"), [(0, "before"), (2, "after")])
def test_a_score_is_called_before_or_after_only_if_it_is(train, capsys, lost, absent):
    words = [SHORT, "data.eval=auto", "eval.every=1", "run.steps=2"]
    run = train(*words)
    lines = run.scores_file.read_text().splitlines(True)
    run.scores_file.write_text("".join(lines[:lost] + lines[lost + 1 :]))
    capsys.readouterr()
    train(*words)
    out, err = capsys.readouterr()
    assert f"scores.jsonl has lost lines, the first of them for step {lost}" in err
    assert f"% {absent}" not in out and "% at step 1" in out


@pytest.mark.parametrize("rank", [0, 2])
def test_a_half_written_run_json_does_not_block_a_checkpoint(train, tmp_path, capsys, rank):
    words = [SHORT, f"learner.lora_rank={rank}"]
    run = train(*words)
    run.run_file.write_bytes(run.run_file.read_bytes()[:100])
    assert main(["export", str(run.path), str(tmp_path / "out")]) == 0
    assert "run.json cannot be read" in capsys.readouterr().err
    train(*words, "run.steps=2", "learner.lr=0.1", status=2)
    assert run_json(train(*words, "run.steps=2"))["starts"][-1]["after_step"] == 1
    if not rank:
        assert_matches_plain_torch(run)


def test_a_checkpoint_stands_in_for_run_json_in_noticing_changes(train, workshop, tmp_path, capsys):
    data = shutil.copy(workshop / "sums.jsonl", tmp_path / "sums.jsonl")
    train(SHORT, f"data.train={data}").run_file.write_text("{")
    data.write_text(data.read_text().replace("What", "How much"))
    train(SHORT, f"data.train={data}", "run.steps=2", status=2)
    assert "the data has changed" in capsys.readouterr().err


def test_a_run_that_has_lost_its_checkpoints_does_not_start_again(train, capsys):
    run = train(SHORT, "checkpoint.every=0")
    shutil.rmtree(run.checkpoints)
    run.run_file.write_text(json.dumps(run_json(run) | {"status": "running"}))
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    train(SHORT, "run.steps=2", status=2)
    assert "saved a checkpoint, but there is none" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def test_steps_that_are_made_again_leave_their_records_aside(train):
    words = [SHORT, "data.eval=auto", "checkpoint.every=0", "checkpoint.final=false"]
    run = train(*words)
    run.run_file.write_text(json.dumps(run_json(run) | {"status": "running"}))
    metrics, scores, rollouts = run.metrics(), score_lines(run), run.rollouts_file(1).read_bytes()
    assert [line["step"] for line in train(*words).metrics()] == [1]
    [aside] = map(RunFolder, run.rewound.iterdir())
    assert (aside.metrics(), score_lines(aside), aside.rollouts_file(1).read_bytes()) == (
        metrics,
        scores[1:],
        rollouts,
    )
    assert (aside.samples(1) / "holdout.jsonl").is_file()
