"""Holders are real processes. Another node is one that reports another kernel."""

import errno
import fcntl
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier

import pytest

from pepo_rl.errors import RunError, UserError
from pepo_rl.runs import lock
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.lifecycle import claimed
from pepo_rl.runs.recorder import _append

HOLDER = """
import sys
from pathlib import Path
from pepo_rl.runs import files, lock

folder, where, flock = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
lock._BEAT_SECONDS, here = 0.02, lock._place()
lock._place = lambda: here | {"here": {}, "container": {"namespace": "-"}, "node": {"kernel": "-"}}[where]
if flock == "unseen":
    lock._flock = lambda _: True
with lock.locked(folder), files.replacing(folder / "run.json") as draft:
    print("held", flush=True)
    input()
    draft.write_text("the first")
"""


@pytest.fixture
def hold(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.02)
    with ExitStack() as stack:

        def start(where, flock="seen"):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            command = [sys.executable, "-c", HOLDER, tmp_path, where, flock]
            holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            stack.callback(holder.kill)
            assert holder.stdout.readline() == "held\n"
            return holder

        yield start


def no_flock(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)


def assert_refused(folder):
    with pytest.raises(UserError, match="another run is using"), claimed(RunFolder(folder)):
        pass


@pytest.mark.parametrize(("where", "flock"), [("here", "seen"), ("here", "missing"), ("container", "seen")])
def test_on_one_host_nobody_waits(hold, tmp_path, monkeypatch, where, flock):
    holder = hold(where)
    monkeypatch.setattr(lock, "_changes", lambda *_: pytest.fail("it waited"))
    if flock == "missing":
        no_flock(monkeypatch)
    assert_refused(tmp_path)
    holder.send_signal(signal.SIGSTOP)
    assert_refused(tmp_path)
    holder.kill()
    holder.wait()
    with claimed(RunFolder(tmp_path)):
        assert_refused(tmp_path)
    assert not list(tmp_path.glob(".lease*"))


@pytest.mark.parametrize("flock", ["seen", "unseen", "missing"])
def test_another_nodes_run_is_refused_while_it_lives_and_replaced_once_dead(
    hold, tmp_path, monkeypatch, flock
):
    holder = hold("node", flock)
    if flock == "missing":
        no_flock(monkeypatch)
    assert_refused(tmp_path)
    holder.kill()
    holder.wait()
    monkeypatch.setattr(lock, "_PATIENCE_SECONDS", 0.1)
    with claimed(RunFolder(tmp_path)):
        assert_refused(tmp_path)


def test_a_suspended_run_that_still_has_its_flock_is_replaced_and_then_writes_nothing(
    hold, tmp_path, monkeypatch
):
    holder = hold("node")
    holder.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(lock, "_PATIENCE_SECONDS", 0.1)
    with claimed(RunFolder(tmp_path)):
        (tmp_path / "run.json").write_text("the second")
        holder.send_signal(signal.SIGCONT)
        assert "another run took over" in holder.communicate("\n")[1]
        assert lock.check_lease(tmp_path / "run.json")
    assert (tmp_path / "run.json").read_text() == "the second"


def test_a_copy_of_a_live_runs_folder_is_not_in_use(hold, tmp_path, tmp_path_factory, monkeypatch):
    hold("here")
    monkeypatch.setattr(lock, "_changes", lambda *_: pytest.fail("it waited"))
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy") / "run")
    with claimed(RunFolder(copy)):
        assert_refused(copy)
        assert_refused(tmp_path)


def test_a_lost_lease_stops_the_metrics_too(tmp_path):
    with claimed(run := RunFolder(tmp_path)):
        (tmp_path / ".lease-2").write_text("")
        with pytest.raises(RunError, match="another run took over"):
            _append(run.metrics_file, [{"step": 1}])
    assert not run.metrics()


@pytest.mark.parametrize("left", [b"", b"\xff{", b"[1]\n", b'{"host": 3}\n'])
def test_of_several_that_find_a_dead_lease_one_wins(tmp_path, monkeypatch, left):
    (tmp_path / ".lease-7").write_bytes(left)
    no_flock(monkeypatch)
    watched, decided = Barrier(4, timeout=60), Barrier(4, timeout=60)
    monkeypatch.setattr(lock, "_changes", lambda *_: watched.wait() < 0)

    def contend(_):
        try:
            with claimed(RunFolder(tmp_path)):
                decided.wait()
                return True
        except UserError:
            decided.wait()
            return False

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(contend, range(4))) == 1
