import os
import socket
import subprocess
import sys
from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from pepo_rl.errors import RunError
from pepo_workers.cluster.ray_session import own_head, ray_environment
from pepo_workers.cluster.reaper import reaped_scratch
from pepo_workers.cluster.workers import Role, WorkerLost, results
from pepo_workers.learner.learner import Learner
from tests.folders import run_json


def test_running_out_of_memory_names_the_key_to_lower(train, monkeypatch, capsys):
    monkeypatch.setattr(Learner, "_backward", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert run_json(train(status=1))["status"] == "failed"
    assert "lower learner.max_tokens_per_micro_batch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cause", "starting", "tried_again"),
    [
        ("RuntimeError: CUDA error: an illegal memory access was encountered", False, True),
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", False, False),
        ("ValueError: unknown architecture", True, False),
    ],
)
def test_only_what_a_fresh_worker_may_survive_is_tried_again(tmp_path, cause, starting, tried_again):
    assert isinstance(Role("engine", 0, tmp_path).failed(cause, starting=starting), WorkerLost) == tried_again


def test_the_dead_worker_is_named_and_not_the_peer_that_noticed(tmp_path):
    peer, dead, stuck = Future(), Future(), Future()
    peer.set_exception(Role("learner", 0, tmp_path).failed("Connection closed by peer", starting=False))
    dead.set_exception(Role("learner", 1, tmp_path).killed())
    with pytest.raises(RunError, match="learner 1 failed"):
        results([peer, dead, stuck])


def test_the_reaper_ends_only_its_own_jobs_processes():
    def sleeper(folder):
        return subprocess.Popen(["sleep", "100"], env=os.environ | {"HOME": str(folder / "home")})

    with reaped_scratch() as other:
        neighbour = sleeper(other)
        with reaped_scratch() as own:
            ours = sleeper(own)
        assert ours.wait(5) == -9 and neighbour.poll() is None and not own.exists()
    assert neighbour.wait(5) == -9


def test_an_address_with_no_ray_behind_it_is_refused(train, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        for address, message in ((f"127.0.0.1:{port}", "nothing answers"), ("ray://head:10001", "host:port")):
            train("cluster.mode=ray", f"cluster.address={address}", status=2)
            assert message in capsys.readouterr().err


def test_a_ray_that_is_slow_to_start_is_tried_three_times(tmp_path, monkeypatch):
    late = TimeoutError("The node timed out during startup.\nMore")
    ray = SimpleNamespace(
        init=Mock(side_effect=[late, late, None, late, late, late]), shutdown=Mock(), _private=Mock()
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    with own_head(tmp_path, ray_environment(tmp_path), cpus=0):
        assert (ray.init.call_count, ray.shutdown.call_count) == (3, 2)
    with (
        pytest.raises(RunError, match=r"Ray did not start: The node timed out during startup\.$"),
        own_head(tmp_path, ray_environment(tmp_path), cpus=0),
    ):
        pass
