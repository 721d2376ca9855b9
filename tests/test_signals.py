import os
import signal

import pytest
import torch

from pepo_rl.runs.stop import SIGNALS
from pepo_rl.step.generation import Generator
from pepo_workers.cluster.learner_pool import LearnerPool
from tests.reference import saved_tensors

HANDLED = (*SIGNALS, signal.SIGINT)


@pytest.fixture(autouse=True)
def foreground():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("number", "owner", "method", "saved"),
    [
        (signal.SIGTERM, Generator, "start", 1),  # step 2 is given up
        (signal.SIGUSR1, LearnerPool, "apply", 2),  # step 2 is finished first
        (signal.SIGUSR2, LearnerPool, "accumulate", 2),
        (signal.SIGINT, LearnerPool, "apply", 2),
    ],
)
@pytest.mark.parametrize("method_words", ["method=pepo", "method=pespo advantage.first_pass=0"])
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
    assert run.facts()["status"] == "unfinished" and len(run.metrics()) == saved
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
