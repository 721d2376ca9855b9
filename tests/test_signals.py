import os
import signal
import subprocess
import sys
from concurrent.futures import Future

import pytest
import torch

from pepo_rl.errors import RunError
from pepo_rl.records import Outcome, Verdict
from pepo_rl.rewards.pool import RewardPool
from pepo_rl.rollout.generation import Generator
from pepo_rl.runs.checkpoints import newest_checkpoint
from pepo_rl.runs.folder import RunFolder
from pepo_rl.system.signals import SIGNALS
from pepo_rl.training.credit_assignment import CreditAssigner
from pepo_workers.cluster.learner_pool import LearnerPool
from tests.folders import run_json
from tests.reference import assert_matches_plain_torch, saved_rows, saved_tensors

HANDLED = (*SIGNALS, signal.SIGINT)


@pytest.fixture(autouse=True)
def foreground():
    """A background job ignores both."""
    before = (
        signal.signal(signal.SIGINT, signal.default_int_handler),
        signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    yield
    signal.signal(signal.SIGINT, before[0])
    signal.signal(signal.SIGHUP, before[1])


@pytest.mark.parametrize(
    ("number", "owner", "method", "saved"),
    [
        (signal.SIGTERM, Generator, "start", 1),  # step 2 is given up
        (signal.SIGUSR1, LearnerPool, "apply", 2),  # step 2 is finished first
        (signal.SIGUSR2, LearnerPool, "accumulate", 2),
        (signal.SIGHUP, Generator, "start", 1),
        (signal.SIGINT, LearnerPool, "apply", 2),
    ],
)
@pytest.mark.parametrize(
    "method_words",
    ["method=pepo", pytest.param("method=pespo advantage.first_pass=0", marks=pytest.mark.long)],
)
def test_a_signal_saves_and_the_same_command_finishes(
    train, monkeypatch, number, owner, method, saved, method_words
):
    settings = ["run.steps=3", "checkpoint.every=0", "run.deterministic=true", *method_words.split()]
    handlers, original, calls = [signal.getsignal(n) for n in HANDLED], getattr(owner, method), []

    def signalling(*args):
        calls.append(None)
        if len(calls) == 2:
            os.kill(os.getpid(), number)
        return original(*args)

    monkeypatch.setattr(owner, method, signalling)
    run = train(*settings, status=130 if number == signal.SIGINT else 75)
    assert run_json(run)["status"] == "unfinished" and len(run.metrics()) == saved
    assert [path.name for path in run.checkpoints.iterdir()] == [f"step-{saved:06d}"]
    assert [signal.getsignal(n) for n in HANDLED] == handlers

    runs = train(*settings), train(*settings, name="unbroken")
    ours, theirs = (saved_tensors(run.checkpoints / "step-000003", "weights") for run in runs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_second_ctrl_c_stops_at_once_and_the_next_start_says_what_was_lost(train, monkeypatch, capsys):
    settings, apply, calls = ["run.steps=3", "checkpoint.every=0"], LearnerPool.apply, []

    def interrupted(*args):
        calls.append(None)
        for _ in range(2 if len(calls) == 2 else 0):
            signal.raise_signal(signal.SIGINT)
        return apply(*args)

    monkeypatch.setattr(LearnerPool, "apply", interrupted)
    run = train(*settings, status=130)
    assert len(run.metrics()) == 1 and not run.checkpoints.exists()
    assert len(train(*settings).metrics()) == 3
    assert "had reached step 1, but no checkpoint holds the steps from 1 on" in capsys.readouterr().err


def test_a_stopped_tracker_draws_anew_for_a_larger_step(train, monkeypatch):
    settings = ["method=spo", "advantage.first_pass=0", "run.steps=2", "learner.updates_per_step=2"]
    start, calls = Generator.start, []

    def stopping(*args):
        calls.append(None)
        return signal.raise_signal(signal.SIGTERM) if len(calls) == 2 else start(*args)

    monkeypatch.setattr(Generator, "start", stopping)
    train(*settings, "checkpoint.every=0", status=75)
    run = train(*settings, "rollout.prompts_per_step=6", "run.allow_changes=true")
    assert len(saved_rows(run, 2)) == 6 and run.metrics()[1]["updates"] == 2


@pytest.mark.slow
@pytest.mark.long
def test_ctrl_c_saves_although_it_also_ended_the_reader_of_the_messages(tiny_run, tmp_path):
    words = tiny_run(tmp_path / "run", "run.steps=100000", "checkpoint.every=0", "learner.lr=1e-5")
    with subprocess.Popen(
        [sys.executable, "-m", "pepo_launch", "train", *words], stderr=subprocess.PIPE
    ) as job:
        assert any(line.startswith(b"step 1/") for line in job.stderr)
        job.stderr.close()
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == 130
    run = RunFolder(tmp_path / "run")
    assert newest_checkpoint(run).step == len(run.metrics())


def test_under_nohup_a_hang_up_changes_nothing(train, monkeypatch):
    start = Generator.start
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    monkeypatch.setattr(Generator, "start", lambda *args: signal.raise_signal(signal.SIGHUP) or start(*args))
    assert run_json(train())["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("redirection", [">/dev/full 2>&1", "<&- >&- 2>&-"])
@pytest.mark.long
def test_a_run_whose_output_cannot_be_written_finishes(tiny_run, tmp_path, redirection):
    words = tiny_run(tmp_path / "run", "run.steps=2")
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "pepo_launch", "train"]
    assert subprocess.run([*command, *words]).returncode == 0
    assert len(RunFolder(tmp_path / "run").metrics()) == 2


@pytest.mark.parametrize(
    ("method_words", "owner", "method", "fatal", "saved"),
    [
        ("method=pepo", CreditAssigner, "__call__", 3, 2),
        ("method=pepo", Generator, "start", 3, 2),
        ("method=pespo advantage.first_pass=0", Generator, "start", 3, 2),
        ("method=pespo advantage.first_pass=0", CreditAssigner, "__call__", 3, None),  # the tracker has moved
        ("learner.updates_per_step=2", LearnerPool, "accumulate", 4, None),  # and here the weights
    ],
)
@pytest.mark.long
def test_a_failure_of_the_drivers_saves_the_last_step_if_that_is_still_held(
    train, monkeypatch, method_words, owner, method, fatal, saved
):
    settings, original, calls = (
        ["run.steps=3", "checkpoint.every=0", *method_words.split()],
        getattr(owner, method),
        [],
    )

    def failing(*args):
        result = original(*args)
        calls.append(None)
        if len(calls) == fatal:
            raise RunError("a fault")
        return result

    monkeypatch.setattr(owner, method, failing)
    run = train(*settings, status=1)
    assert getattr(newest_checkpoint(run), "step", None) == saved and run_json(run)["error"] == "a fault"
    assert_matches_plain_torch(train(*settings))


def test_a_reward_that_breaks_later_stops_the_run_saved_and_before_it_is_trained_on(train, monkeypatch):
    start, grade, steps = Generator.start, RewardPool.grade, []

    def breaking(*args):
        if len(steps) < 2:
            return grade(*args)
        failed = Verdict(0.0, "error", outcomes=[Outcome("judge", "error", "it is down")])
        (verdicts := Future()).set_result([failed] * len(args[-1]))
        return verdicts

    monkeypatch.setattr(Generator, "start", lambda *args: steps.append(None) or start(*args))
    monkeypatch.setattr(RewardPool, "grade", breaking)
    run = train("run.steps=3", "checkpoint.every=0", status=1)
    assert newest_checkpoint(run).step == len(run.metrics()) == 1
