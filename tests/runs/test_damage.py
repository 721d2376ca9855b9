"""Run folders whose small files were cut short."""

import pytest

from pepo_launch.cli import main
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
    assert train(*words, "run.steps=2").facts()["starts"][-1]["after_step"] == 1
    if not rank:
        assert_matches_plain_torch(run)
