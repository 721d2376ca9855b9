"""Whole runs with a teacher."""

import json

import numpy as np
import pytest

from pepo_launch.cli import main
from tests.folders import score_lines
from tests.jobs import on_cpus_or, started
from tests.reference import assert_matches_plain_torch, load, saved_rows, teacher_error
from tests.rollout.talker import SOURCE, save_talker
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow
OWN = """
def halved(rollout, advantage, teacher_logprobs):
    return teacher_logprobs / 2

def squared(logprobs, teacher_logprobs):
    return (logprobs - teacher_logprobs) ** 2, {"teacher": teacher_logprobs.sum()}
"""


@pytest.fixture
def unanswered(tmp_path):
    """The words of a run on prompts alone."""
    (path := tmp_path / "prompts.csv").write_text(
        "prompt\n" + "".join(f"Tell me of {i}.\n" for i in range(40))
    )
    return ["method=distill", f"data.train={path}", "reward=math", "reward.function=null"]


@pytest.mark.parametrize(
    ("words", "weight"),
    [
        ("method=distill rollout.group_size=1 learner.lora_rank=2", 1),
        ("method=grpo loss.kl=0.1 learner.updates_per_step=2", 0.5),
    ],
)
def test_a_resumed_run_is_plain_torchs(train, teacher, words, weight, capsys):
    words = [*words.split(), f"teacher.path={teacher}", f"teacher.weight={weight}"]
    train(*words)
    run = train(*words, "run.steps=2")
    assert teacher_error(run, load(teacher), weight) < 1e-4
    assert_matches_plain_torch(run)
    gaps = np.concatenate([np.subtract(r["logprobs"], r["teacher_logprobs"]) for r in saved_rows(run, 2)])
    assert run.metrics()[1]["teacher_kl"] == pytest.approx(gaps.mean(), rel=1e-5)
    assert main(["replay", str(run.path)]) == 0
    assert "The token advantages are the same" in capsys.readouterr().out


def test_it_needs_no_answers_and_the_kl_falls(train, teacher, unanswered, capsys):
    run = train(*unanswered, f"teacher.path={teacher}", "data.eval=auto", "run.steps=8", "learner.lr=1e-2")
    before, after = score_lines(run)
    assert after["loss"] < before["loss"] and "accuracy" not in after
    assert all(line["reward"] is None and not line["verifier_errors"] for line in run.metrics())
    assert {row["status"] for row in saved_rows(run, 1)} == {"no_reward"}
    assert "teacher KL" in capsys.readouterr().err and (run.path / "report.html").exists()
    assert main(["report", str(run.path)]) == 0 and f"{after['loss']:.4f}" in capsys.readouterr().out
    assert main(["train", str(run.path), "run.steps=9"]) == 0
    assert main(["eval", str(run.path), f"run.dir={run.path}-eval"]) == 2
    assert "its KL needs the teacher" in capsys.readouterr().err


def test_only_the_models_own_tokens_of_an_episode_are_taught(train, tmp_path):
    (tmp_path / "my.py").write_text(SOURCE)
    student, teacher = save_talker(tmp_path / "student"), save_talker(tmp_path / "teacher")
    other = load(teacher)
    other.model.norm.weight.data *= 0.5
    other.save_pretrained(teacher)
    words = [f"model.path={student}", f"teacher.path={teacher}", f"rollout.tools=[{tmp_path}/my.py:add]"]
    run = train("method=distill", *words, "rollout.max_new_tokens=60")
    assert not all(all(row["sampled"]) for row in saved_rows(run, 1))
    assert teacher_error(run, other) < 1e-4
    assert_matches_plain_torch(run)


def test_a_rule_and_a_loss_may_name_its_logprobs(train, teacher, tmp_path, capsys):
    (tmp_path / "my.py").write_text(OWN)
    own = [f"credit.function={tmp_path}/my.py:halved", f"loss.function={tmp_path}/my.py:squared"]
    train(*own, status=2)
    assert "names teacher_logprobs, so it needs teacher.path" in capsys.readouterr().err
    run = train(*own, "method=distill", f"teacher.path={teacher}", "teacher.weight=0")
    rows, [line] = saved_rows(run, 1), run.metrics()
    assert all(np.allclose(row["token_advantages"], np.divide(row["teacher_logprobs"], 2)) for row in rows)
    assert line["custom/teacher"] == pytest.approx(np.mean([sum(row["teacher_logprobs"]) for row in rows]))


def test_a_teacher_with_less_padding_pushes_the_student_off_its_own(train, tmp_path):
    run = train("method=distill", f"teacher.path={save_tiny(tmp_path / 'teacher', vocab_size=259, seed=1)}")
    ids, credit = (
        np.concatenate([r[name] for r in saved_rows(run, 1)]) for name in ("response_ids", "token_advantages")
    )
    assert (ids >= 259).any() and (credit[ids >= 259] < -5).all() and np.isfinite(credit).all()


def test_a_teacher_that_cannot_score_the_students_tokens_is_refused(train, tmp_path, capsys):
    (tokenizer := tiny_tokenizer()).add_tokens(["<tool>"])
    tokenizer.save_pretrained(tmp_path / "other")
    tiny_model().save_pretrained(tmp_path / "other")
    for path, message in [
        (tmp_path / "other", "the token '<tool>' has no id in the model's, and id 259 in the teacher's"),
        (save_tiny(tmp_path / "short", max_position_embeddings=32), "teacher.path has 32 positions"),
        (tmp_path / "none", "teacher.path: there is no folder"),
        ("null", "method=distill needs teacher.path"),
    ]:
        assert not train("method=distill", f"teacher.path={path}", status=2).run_file.exists()
        assert message in capsys.readouterr().err


def test_a_run_does_not_resume_under_a_changed_teacher(train, tmp_path, capsys):
    words = ["method=distill", f"teacher.path={save_tiny(tmp_path / 'teacher', seed=1)}"]
    train(*words)
    save_tiny(tmp_path / "teacher", seed=2)
    train(*words, "run.steps=2", status=2)
    assert "the teacher has changed" in capsys.readouterr().err


def test_the_plan_counts_its_time(workshop, teacher, capsys):
    plans = []
    for path in ("null", teacher):
        words = [f"model.path={workshop / 'model'}", f"teacher.path={path}", "--gpu", "H100", "--json"]
        assert main(["plan", *words, "--trained-share", "1"]) == 0
        plans.append(json.loads(capsys.readouterr().out)["stage_seconds"]["train"])
    assert plans[1] > 1.2 * plans[0]


@pytest.mark.long
@pytest.mark.parametrize("words", ["loss.kl=0.1", "learner.lora_rank=2 run.max_staleness=1"])
def test_two_ranks_under_zero_3_on_ray(tiny_run, teacher, tmp_path, words):
    on_cpus_or(3)
    words += f" method=grpo teacher.path={teacher} learner.workers=2 learner.zero_stage=3 run.steps=2"
    with started(tiny_run, tmp_path, *words.split()) as job:
        assert job.watch() == 0, job.output
    assert teacher_error(job.folder, load(teacher)) < 1e-4
    assert_matches_plain_torch(job.folder)
