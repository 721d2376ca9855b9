"""Kills and full disks, while a checkpoint is saved or its optimizer state dropped."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pepo_launch.cli import main
from pepo_rl.config.schema import CheckpointConfig, Config
from pepo_rl.runs import files
from pepo_rl.runs.checkpointer import Checkpointer
from pepo_rl.runs.checkpoints import checkpoint_to_read, drop_optimizer_state, newest_checkpoint
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.lifecycle import claimed
from pepo_rl.runs.resume import rewind
from pepo_rl.runs.writer import Writer
from tests.reference import assert_matches_plain_torch
from tests.tiny import save_tiny

CHANGES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


@pytest.fixture(scope="module")
def trained(tiny_run, tmp_path_factory):
    """Three steps of a model small enough to copy at every kill."""
    folder = tmp_path_factory.mktemp("saved")
    model = save_tiny(folder / "model", hidden_size=8, intermediate_size=8, head_dim=8)
    words = [f"model.path={model}", "rollout.max_new_tokens=4", "run.steps=3", "checkpoint.keep=3"]
    assert main(["train", *tiny_run(folder / "run", *words)]) == 0
    return RunFolder(folder / "run")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def killed_everywhere(original, copy, action):
    """Yields a copy of the run as SIGKILL leaves it, before each file operation of `action` in turn."""
    for fatal in itertools.count():
        shutil.rmtree(copy, ignore_errors=True)
        run = RunFolder(shutil.copytree(original, copy))
        if not (child := os.fork()):
            seen = itertools.count()

            def strike(event, _, seen=seen, fatal=fatal):
                if event in CHANGES and next(seen) == fatal:
                    os.kill(os.getpid(), signal.SIGKILL)

            try:
                sys.addaudithook(strike)
                action(run)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        yield run
        if not status:
            return


def checkpointer(run, source, writer):
    """Its learners write what real ones did."""

    def save(draft):
        for path in set(source.iterdir()) - {source / "checkpoint.json"}:
            (draft / path.name).write_bytes(path.read_bytes())

    pools = SimpleNamespace(
        learners=SimpleNamespace(save=save, saved=dict), learners_turn=int, engines_turn=int
    )
    return Checkpointer(Config(checkpoint=CheckpointConfig(keep=2)), run, pools, dict, writer)


def test_killed_anywhere_in_a_save_a_whole_checkpoint_is_left_and_no_litter(
    trained, tmp_path, capsys, caplog
):
    before, last = (
        RunFolder(shutil.copytree(trained.path, tmp_path / "before")),
        trained.checkpoints / "step-000003",
    )
    shutil.rmtree(before.checkpoints / last.name)
    before.run_file.write_text(before.run_file.read_text().replace('"finished"', '"running"'))

    def save(run):
        checkpointer(run, last, writer := Writer()).save(3)
        writer.close()

    states = set()
    for run in killed_everywhere(before.path, tmp_path / "run", save):
        states.add(tuple(sorted(path.name for path in run.checkpoints.iterdir())))
        newest = newest_checkpoint(run)
        rewind(run, newest.step)
        checkpointer(run, last, None)
        names = [f"step-00000{step}" for step in (newest.step - 1, newest.step)]
        assert sorted(path.name for path in run.checkpoints.iterdir()) == names
        assert all(contents(run.checkpoints / name) == contents(trained.checkpoints / name) for name in names)
        assert run.metrics() == trained.metrics()[: newest.step]
    assert len(states) == 5  # not begun, drafted, committed, the oldest being removed, done
    assert "damaged" not in capsys.readouterr().err + caplog.text


def test_killed_anywhere_in_dropping_the_optimizer_every_checkpoint_still_exports(trained, tmp_path):
    before = RunFolder(shutil.copytree(trained.path, tmp_path / "before"))
    shutil.rmtree(before.checkpoints / "step-000001")
    kills = 0
    for run in killed_everywhere(before.path, tmp_path / "run", drop_optimizer_state):
        assert [checkpoint_to_read(path).step for path in sorted(run.checkpoints.iterdir())] == [2, 3]
        drop_optimizer_state(run)
        left = sorted(path.name for path in run.checkpoints.glob("*/*"))
        assert left == sorted(2 * ["checkpoint.json", "learner.json", "weights-00001.safetensors"])
        kills += 1
    assert kills > 8


def test_a_run_that_dropped_its_optimizer_exports_and_refuses_more_steps(train, tmp_path, capsys):
    run = train("rollout.max_new_tokens=4")
    assert list(run.checkpoints.glob("*/exp_avg*"))
    train("rollout.max_new_tokens=4", "checkpoint.drop_optimizer=true")
    assert not list(run.checkpoints.glob("*/exp_avg*"))
    before = contents(run.path)
    train("rollout.max_new_tokens=4", "run.steps=2", status=2)
    assert "its optimizer state was removed" in capsys.readouterr().err
    assert main(["export", str(run.checkpoints / "step-000001"), str(tmp_path / "out")]) == 0
    assert contents(run.path) == before


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a tmpfs is not allowed")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_gives_one_message_and_loses_no_checkpoint(train, small_disk, capsys):
    words = ["rollout.max_new_tokens=4"]
    run = train(*words, name="disk/run")
    before = contents(run.checkpoints)
    for room, status in [(2_000_000, 1), (9000, 1), (0, 2)]:  # in a checkpoint, in a small file, in the lock
        (small_disk / "ballast").write_bytes(b"")
        (small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free - room))
        capsys.readouterr()
        train(*words, "run.steps=2", name="disk/run", status=status)
        [message] = [line for line in capsys.readouterr().err.splitlines() if "No space left" in line]
        assert message.startswith("pepo: ") and (status == 2 or message.endswith("resumes after step 1"))
        assert contents(run.checkpoints) == before
    (small_disk / "ballast").unlink()
    assert_matches_plain_torch(train(*words, "run.steps=2", name="disk/run"))


def test_a_quota_that_shows_only_at_the_flush_loses_no_checkpoint(trained, tmp_path, monkeypatch):
    run = RunFolder(shutil.copytree(trained.path, tmp_path / "run"))

    def over_quota(_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(files, "_flush", over_quota)
    with pytest.raises(RuntimeError, match=r"quota is full .* resumes after step 3"), claimed(run):
        checkpointer(run, trained.checkpoints / "step-000003", writer := Writer()).save(4)
        writer.close()
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["step-000002", "step-000003"]
