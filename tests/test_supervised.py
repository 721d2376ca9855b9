"""Whole runs of method=sft."""

import json

import pytest
import torch

from pepo_launch.cli import main
from pepo_rl.runs.folder import RunFolder
from tests.folders import run_json, score_lines
from tests.jobs import on_cpus_or, started
from tests.reference import assert_matches_plain_torch, load, saved_rows
from tests.tiny import plain_scores, tiny_tokenizer

pytestmark = pytest.mark.slow
NO_REWARD = ("reward=math", "reward.function=null")


@pytest.fixture
def sft(workshop):
    return ["method=sft", f"data.train={workshop / 'chats.jsonl'}", *NO_REWARD]


def conversations(path):
    return [json.loads(line)["messages"] for line in path.read_text().splitlines()]


@torch.no_grad()
def cross_entropy(model, chats):
    """Straight from the messages, a turn at a time."""
    tokenizer, logprobs = tiny_tokenizer(), []
    for chat in chats:
        for at in range(1, len(chat), 2):
            prompt = tokenizer.apply_chat_template(chat[:at], add_generation_prompt=True)["input_ids"]
            turn = tokenizer.encode(chat[at]["content"] + "<|end|>", add_special_tokens=False)
            logprobs.append(plain_scores(model, prompt, turn)[0])
    return -float(torch.cat(logprobs).mean())


@pytest.mark.parametrize("words", ["learner.updates_per_step=2", "learner.lora_rank=2 model.thinking=false"])
def test_a_resumed_run_is_plain_torchs(train, sft, words):
    train(*sft, *words.split())
    run = train(*sft, *words.split(), "run.steps=2")
    assert_matches_plain_torch(run)
    assert run_json(run)["placement"]["engines"] == 0


def test_the_loss_is_the_cross_entropy_of_the_assistants_tokens(train, sft, workshop, tmp_path, capsys):
    run = train(*sft, "data.eval=auto", "rollout.prompts_per_step=32", "checkpoint.best=true")
    chats = conversations(workshop / "chats.jsonl")
    drawn = {int(row["problem_id"].partition("-")[2]) - 1 for row in saved_rows(run, 1)}
    held = [chat for at, chat in enumerate(chats) if at not in drawn]
    [line], initial = run.metrics(), load(workshop / "model")
    assert len(held) == 8 and line["reward"] is None and "entropy" not in line
    assert line["loss"] == pytest.approx(cross_entropy(initial, [chats[at] for at in drawn]), rel=1e-5)
    before, after = losses = [cross_entropy(model, held) for model in (initial, load(run.model))]
    assert [own["loss"] for own in score_lines(run)] == pytest.approx(losses, rel=1e-5)
    assert after < before and run.best_checkpoint.exists()
    printed = capsys.readouterr()
    assert (
        f"{before:.4f} before, {after:.4f} after" in printed.out
        and "accuracy" not in printed.out + printed.err
    )
    assert (run.path / "report.html").exists()

    assert main(["eval", str(run.path), f"run.dir={tmp_path / 'again'}"]) == 0
    assert score_lines(RunFolder(tmp_path / "again"))[0]["loss"] == pytest.approx(after, rel=1e-5)
    assert main(["report", str(run.path)]) == 0
    table = capsys.readouterr().out
    assert f"{after:.4f}" in table and "holdout: loss in nats" in table and "Mean" not in table
    assert main(["replay", str(run.path)]) == 2
    assert "holds supervised examples" in capsys.readouterr().err


def test_a_set_with_a_reward_is_sampled_from_the_trained_weights(train, workshop, tmp_path):
    sets = f"data.eval=[{workshop / 'others.jsonl'}]"
    run = train(
        "method=sft", f"data.train={workshop / 'chats.jsonl'}", sets, "data.eval_limit=4", "run.steps=2"
    )
    assert main(["eval", str(run.path), f"run.dir={tmp_path / 'again'}"]) == 0
    before, after, again = (
        (folder.samples(step) / "others.jsonl").read_text()
        for folder, step in ((run, 0), (run, 2), (RunFolder(tmp_path / "again"), 2))
    )
    assert before != after == again
    assert all("accuracy" in line and "loss" not in line for line in score_lines(run))


@pytest.mark.parametrize(
    "word", ["teacher.path=a", "loss.kl=0.1", "loss.objective=gspo", "credit=proximal", "run.max_staleness=1"]
)
def test_a_setting_of_sampled_responses_is_refused(train, sft, word, capsys):
    train(*sft, word, status=2)
    assert "is for sampled responses" in capsys.readouterr().err


def test_the_plan_has_no_generation(workshop, capsys):
    words = [
        f"model.path={workshop / 'model'}",
        "method=sft",
        "data.eval=null",
        "--gpus",
        "2",
        "--gpu",
        "H100",
    ]
    assert main(["plan", *words, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["engines"], plan["learners"], plan["stage_seconds"]["generate"]) == (0, 2, 0)
    assert plan["step_seconds"] > 0


@pytest.mark.long
@pytest.mark.parametrize("evaluation", ["data.eval=auto", "data.eval=[{}/others.jsonl] data.eval_limit=2"])
def test_two_ranks_under_zero_3_on_ray(tiny_run, sft, workshop, tmp_path, evaluation):
    on_cpus_or(2)
    words = [
        *sft,
        "learner.workers=2",
        "learner.zero_stage=3",
        "run.steps=2",
        *evaluation.format(workshop).split(),
    ]
    with started(tiny_run, tmp_path, *words) as job:
        assert job.watch() == 0, job.output
    assert_matches_plain_torch(job.folder)
    assert len(score_lines(job.folder)) == 2
