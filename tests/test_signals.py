import os
import signal

import pytest
import torch

from pepo_rl.runs.stop import SIGNALS
from pepo_rl.step.generation import Generator
from pepo_workers.cluster.learner_pool import LearnerPool
from tests.reference import saved_tensors


@pytest.mark.parametrize(
    ("number", "owner", "method", "saved"),
    [
        (signal.SIGTERM, Generator, "start", 1),  # step 2 is given up
        (signal.SIGUSR1, LearnerPool, "apply", 2),  # step 2 is finished first
        (signal.SIGUSR2, LearnerPool, "accumulate", 2),
    ],
)
@pytest.mark.parametrize("method_words", ["method=pepo", "method=pespo advantage.first_pass=0"])
def test_a_signal_saves_and_the_same_command_finishes(
    train, monkeypatch, number, owner, method, saved, method_words
):
    settings = ["run.steps=3", "checkpoint.every=0", "run.deterministic=true", *method_words.split()]
    handlers, original, calls = [signal.getsignal(n) for n in SIGNALS], getattr(owner, method), []

    def signalling(*args):
        calls.append(None)
        if len(calls) == 2:
            os.kill(os.getpid(), number)
        return original(*args)

    monkeypatch.setattr(owner, method, signalling)
    run = train(*settings, "checkpoint.final=true", status=75)
    assert run.facts()["status"] == "unfinished" and len(run.metrics()) == saved
    assert [path.name for path in run.checkpoints.iterdir()] == [f"step-{saved:06d}"]
    assert [signal.getsignal(n) for n in SIGNALS] == handlers

    runs = (
        train(*settings, "checkpoint.final=true"),
        train(*settings, "checkpoint.final=true", name="unbroken"),
    )
    ours, theirs = (saved_tensors(run.checkpoints / "step-000003", "weights") for run in runs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
