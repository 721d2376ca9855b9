import json
import shutil

import pytest

from pepo_rl.errors import UserError
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.lifecycle import claimed
from tests.folders import run_json, score_lines
from tests.reference import (
    assert_matches_plain_torch,
    relative_error,
    sampling_error,
    saved_rows,
    saved_tensors,
)
from tests.tiny import save_tiny

SHORT = "rollout.max_new_tokens=4"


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


@pytest.mark.long
def test_five_restarts_before_at_and_after_an_epochs_end(train, workshop, tmp_path):
    (tmp_path / "few.jsonl").write_text("".join((workshop / "sums.jsonl").read_text().splitlines(True)[:6]))
    # An epoch is three steps.
    words = [SHORT, f"data.train={tmp_path / 'few.jsonl'}", "rollout.prompts_per_step=2", "checkpoint.keep=2"]
    unbroken = train(*words, "learner.warmup_updates=9", "run.steps=6", name="unbroken")
    for steps in range(1, 7):
        run = train(*words, "learner.warmup_updates=9", f"run.steps={steps}")
    assert prompts_and_responses(run, range(1, 7)) == prompts_and_responses(unbroken, range(1, 7))
    assert [line["lr"] for line in run.metrics()] == [line["lr"] for line in unbroken.metrics()]
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["step-000005", "step-000006"]
    assert [start["after_step"] for start in run_json(run)["starts"]] == list(range(6))
    replay = assert_matches_plain_torch(run)
    for step in range(2, 7):  # each is the first after a resume
        assert sampling_error(replay.at(step - 1), saved_rows(run, step), 0.9).max() < 1e-3
    assert sampling_error(replay.at(0), saved_rows(run, 6), 0.9).max() > 1e-2


def test_a_last_evaluation_that_a_kill_prevented_or_cut_short_is_made(train, workshop):
    sets = ",".join(f"{{path:{workshop / 'others.jsonl'},name:{name}}}" for name in "ab")
    words = [SHORT, f"data.eval=[{sets}]", "data.eval_limit=2"]
    run = train(*words)
    whole = run.scores_file.read_text()
    for lines in (2, 3):
        run.scores_file.write_text("".join(whole.splitlines(True)[:lines]) + '{"step": 1, "na')
        run.run_file.write_text(json.dumps(run_json(run) | {"status": "running"}))
        shutil.rmtree(run.model)
        train(*words)
        assert run.scores_file.read_text() == whole and run.model.is_dir() and len(run.metrics()) == 1


def test_a_finished_run_whose_last_checkpoint_is_damaged_goes_on_from_the_one_before(train, capsys):
    run = train(SHORT, "run.steps=2")
    (run.checkpoints / "step-000002" / "learner.json").unlink()
    shutil.copytree(run.checkpoints / "step-000001", run.checkpoints / "step-000001-best")
    train(SHORT, "run.steps=3")
    assert "Resuming after step 1" in capsys.readouterr().err
    assert [line["step"] for line in run.metrics()] == [1, 2, 3]
    assert (run.checkpoints / "step-000001-best").is_dir()
    run.metrics_file.unlink()
    train(SHORT, "run.steps=4", "seed=1", status=2)
    assert "seed was 0" in capsys.readouterr().err


def test_allowed_changes_are_named_and_kept_on_record(train, workshop, tmp_path, monkeypatch, capsys):
    data = shutil.copy(workshop / "sums.jsonl", tmp_path / "sums.jsonl")
    words = [SHORT, f"data.train={data}"]
    run = train(*words)
    run.run_file.write_text(json.dumps(run_json(run) | {"started": "long ago"}))
    data.write_text(data.read_text().replace("What", "How much"))
    monkeypatch.setenv("PEPO_IMAGE", "pepo-rl:cpu")
    train(*words, "learner.lr=0.001", "run.steps=2", "run.allow_changes=true")
    said = capsys.readouterr().err
    assert (
        "Warning: learner.lr was 0.003 and is now 0.001" in said and "Warning: the data has changed" in said
    )
    train(*words, "learner.lr=0.001", "run.steps=3")
    facts = run_json(run)
    assert [(change["after_step"], change["name"]) for change in facts["changes"]] == [
        (1, "learner.lr"),
        (1, "data"),
    ]
    assert [line["lr"] for line in run.metrics()] == [0.003, 0.001, 0.001]
    assert (facts["started"], facts["image"]) == ("long ago", "pepo-rl:cpu")


def test_changes_that_cannot_work_are_refused_even_so(train, workshop, tmp_path, capsys):
    words = [SHORT, "method=pespo", "advantage.first_pass=0", "learner.lora_rank=2"]
    run = train(*words)
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    for change, message in [
        (f"model.path={save_tiny(tmp_path / 'other', seed=1)}", "adapters belong to the old one"),
        ("learner.lora_rank=4", "learner.lora_rank was 2"),
        ("method=pepo", "tracker throughout"),
        ("data.max_prompt_tokens=30", "tracker's counts"),
    ]:
        train(*words, "run.steps=2", "run.allow_changes=true", change, status=2)
        assert message in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}

    train(SHORT, name="full")
    deeper = save_tiny(tmp_path / "deeper", num_hidden_layers=3)
    train(SHORT, "run.steps=2", "run.allow_changes=true", f"model.path={deeper}", name="full", status=2)
    assert "the architecture has changed" in capsys.readouterr().err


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
    assert [score["step"] for score in score_lines(run)] == [0, 1, 2, 3]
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


def test_one_curve_is_never_made_of_two_sets_or_two_protocols(train, workshop, tmp_path, capsys):
    rows, own = (workshop / "others.jsonl").read_text().splitlines(True), tmp_path / "own.jsonl"
    own.write_text("".join(rows[:2]))
    words = [SHORT, f"data.eval={own}"]
    train(*words)
    train(*words, "run.steps=2", "eval.temperature=1", status=2)
    assert "eval.temperature was 0" in capsys.readouterr().err
    own.write_text("".join(rows[2:4]))
    train(*words, "run.steps=2", status=2)
    assert "(the evaluation data has changed)" in capsys.readouterr().err
    [change] = run_json(train(*words, "run.steps=2", "run.allow_changes=true"))["changes"]
    assert (change["name"], change["after_step"]) == ("data.eval", 1)


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_only_a_line_with_no_end_may_be_half_written(tmp_path, end):
    run = RunFolder(tmp_path)
    run.metrics_file.write_bytes(end.join([b'{"step": 1}', b'{"step": 2}', b'{"st']))
    assert run.metrics() == [{"step": 1}, {"step": 2}]
    run.metrics_file.write_bytes(run.metrics_file.read_bytes() + end)
    with pytest.raises(UserError, match="line 3, is not JSON"):
        run.metrics()


def test_settings_that_were_cut_short_are_not_filled_with_defaults(train, capsys):
    run = train()
    run.config_file.write_text(run.config_file.read_text().partition("learner:")[0])
    train("run.steps=2", "learner.lr=0.5", status=2)
    assert "config.yaml is damaged: it has no learner" in capsys.readouterr().err


def edit_facts(run, **fingerprints):
    facts = run_json(run)
    run.run_file.write_text(json.dumps(facts | {"fingerprints": facts["fingerprints"] | fingerprints}))


def test_what_cannot_change_the_result_does_not_block_a_resume(train, workshop, tmp_path):
    model = shutil.copytree(workshop / "model", tmp_path / "model")
    words = [SHORT, "learner.lora_rank=2", f"model.path={model}"]
    edit_facts(train(*words), architecture="as an older transformers read it")
    (model / "eval_results.json").write_text("{}")
    assert run_json(train(*words, "run.steps=2"))["changes"] == []
    (model / "chat_template.jinja").write_text((model / "chat_template.jinja").read_text() + " ")
    train(*words, "run.steps=3", status=2)


def test_a_key_that_is_newer_than_the_run_had_its_default(train, capsys):
    run = train(SHORT)
    run.config_file.write_text(run.config_file.read_text().replace("  kl: 0.0\n", ""))
    assert "kl:" not in run.config_file.read_text()
    train(SHORT, "run.steps=2", "loss.kl=0.5", status=2)
    assert "loss.kl was 0.0 and is now 0.5" in capsys.readouterr().err
    train(SHORT, "run.steps=2")


def test_a_hub_model_stays_at_the_commit_that_the_run_began_with(train, workshop, monkeypatch):
    monkeypatch.setattr("pepo_rl.model.files._download", lambda *_: workshop / "model")
    train(SHORT, "model.path=someone/model")
    monkeypatch.setattr("pepo_rl.model.files._download", lambda *_: pytest.fail("it asked the hub"))
    assert len(train(SHORT, "model.path=someone/model", "run.steps=2").metrics()) == 2


def test_a_moved_reward_keeps_the_trackers_counts_and_its_first_pass(train, workshop, tmp_path):
    words = [SHORT, "method=spo", "advantage.first_pass=1", f"advantage.cache_dir={tmp_path / 'cache'}"]
    assert train(*words).first_pass_file.read_text() == "40 of 40 prompts\n"
    words += [
        f"reward.function={shutil.copy(workshop / 'rewards.py', tmp_path)}:parity",
        "reward.max_error_share=1",
    ]
    assert run_json(train(*words, "run.steps=2"))["changes"] == []
    assert not train(*words, name="other").first_pass_file.exists()


def test_a_moved_project_resumes_unless_a_file_has_changed(train, workshop, tmp_path, capsys):
    def words(folder):
        return [
            *(SHORT, "data.eval_limit=2", f"model.path={folder}/model", f"data.train={folder}/sums.jsonl"),
            *(f"data.eval={folder}/others.jsonl", f"reward.function={folder}/rewards.py:parity"),
        ]

    train(*words(workshop))
    moved = shutil.copytree(workshop, tmp_path / "moved")
    assert run_json(train(*words(moved), "run.steps=2"))["changes"] == []
    again = shutil.copytree(workshop, tmp_path / "again")
    save_tiny(again / "model", seed=1)
    train(*words(again), "run.steps=3", status=2)
    assert "(the model has changed)" in capsys.readouterr().err


def test_the_first_evaluation_outlives_a_restart_unless_settings_changed(train, tmp_path, capsys):
    (rule := tmp_path / "late.py").write_text("def rule(rollout, advantage):\n    raise KeyError\n")
    words = [SHORT, "data.eval=auto", "credit=custom", f"credit.function={rule}:rule"]
    for extra, evaluates in (("seed=0", True), ("seed=0", False), ("rollout.max_new_tokens=5", True)):
        run = train(*words, extra, status=2)
        assert ("Step 0, holdout" in capsys.readouterr().err) == evaluates
        assert [score["step"] for score in score_lines(run)] == [0] and run.samples(0).is_dir()


def test_older_checkpoints_outlive_a_resume_that_does_not_say_how_many_to_keep(train):
    train(SHORT, "run.steps=3", "checkpoint.keep=10")
    assert len(list(train(SHORT, "run.steps=4").checkpoints.iterdir())) == 4


def test_problems_that_were_trained_on_are_never_held_out_later(train, capsys):
    train(SHORT)
    train(SHORT, "run.steps=2", "data.eval=auto", "run.allow_changes=true", status=2)
    assert "problems that have been trained on" in capsys.readouterr().err
