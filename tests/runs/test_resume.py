import pytest

from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.lifecycle import claimed
from tests.reference import assert_matches_plain_torch, relative_error, saved_rows, saved_tensors


def prompts_and_responses(run, steps):
    return [(row["problem_id"], row["response_ids"]) for step in steps for row in saved_rows(run, step)]


@pytest.mark.parametrize(
    "extra", ["method=pepo", "method=pespo advantage.first_pass=0", "learner.lora_rank=2"]
)
def test_a_resumed_run_ends_where_an_unbroken_one_does(train, extra):
    # Steps of 16 from 40 problems: the last resume crosses an epoch's end.
    settings = [
        "rollout.prompts_per_step=16",
        "rollout.max_new_tokens=4",
        "learner.warmup_updates=5",
        *extra.split(),
    ]
    unbroken = train(*settings, "run.steps=3", name="unbroken")
    for steps, stage in ((1, 1), (2, 3), (3, 2)):
        resumed = train(*settings, f"run.steps={steps}", f"learner.zero_stage={stage}")
    assert prompts_and_responses(resumed, (1, 2, 3)) == prompts_and_responses(unbroken, (1, 2, 3))
    assert [(m["step"], m["lr"]) for m in resumed.metrics()] == [
        (m["step"], m["lr"]) for m in unbroken.metrics()
    ]
    for kind in ("weights", "exp_avg", "exp_avg_sq"):
        ours, theirs = (saved_tensors(run.checkpoints / "step-000003", kind) for run in (resumed, unbroken))
        assert relative_error(ours, theirs) < 1e-4
    assert sorted(path.name for path in resumed.checkpoints.iterdir()) == ["step-000002", "step-000003"]


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(train, capsys):
    run = train("run.steps=2", "data.eval=auto", "eval.every=1")
    shard = run.checkpoints / "step-000002" / "exp_avg-00001.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    run.run_file.write_text(run.run_file.read_text().replace('"finished"', '"running"'))
    with run.metrics_file.open("a") as file:
        file.write('{"step": 3, "rew')
    train("run.steps=3", "data.eval=auto", "eval.every=1")
    messages = capsys.readouterr().err
    assert (
        "step-000002 is damaged: exp_avg-00001.safetensors" in messages
        and "Resuming after step 1" in messages
    )
    assert [line["step"] for line in run.metrics()] == [1, 2, 3]
    assert [score["step"] for score in run.scores()] == [0, 1, 2, 3]
    assert_matches_plain_torch(run)


def test_a_finished_run_is_never_overwritten(train, capsys):
    keep_none = ["checkpoint.every=0", "checkpoint.final=false", "run.steps=2"]
    run = train(*keep_none)
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    for extra, status, message in [
        ("seed=0", 0, "finished already"),
        ("learner.lr=0.1", 2, "learner.lr was 0.003 and is now 0.1"),
        ("run.steps=1", 2, "has run 2 steps"),
        ("run.steps=3", 2, "no checkpoint of its last step"),
    ]:
        train(*keep_none, extra, status=status)
        assert message in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def test_changed_data_is_refused(train, workshop, tmp_path, capsys):
    data = tmp_path / "sums.jsonl"
    data.write_text((workshop / "sums.jsonl").read_text())
    train(f"data.train={data}")
    data.write_text(data.read_text().replace("What", "How much"))
    train(f"data.train={data}", "run.steps=2", status=2)
    assert "the data has changed" in capsys.readouterr().err


def test_a_folder_in_use_or_with_other_files_is_refused(train, tmp_path, capsys):
    with claimed(RunFolder(tmp_path / "run")):
        train(status=2)
    assert "another run is using" in capsys.readouterr().err
    (tmp_path / "run" / "thesis.tex").write_text("mine")
    train(status=2)
    assert "holds other files" in capsys.readouterr().err
