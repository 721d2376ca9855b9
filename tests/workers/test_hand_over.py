"""Whole runs over the transport of a shared GPU. On a CPU its buffer is in main memory."""

import multiprocessing

import pytest

from benchmarks.processes import process_cluster
from benchmarks.synthetic import in_place_of_ray
from pepo_workers.cluster import weight_sync
from pepo_workers.cluster.pools import WorkerPools
from pepo_workers.planning.placement import Placement
from tests.devices import GPUS
from tests.reference import assert_matches_plain_torch, sampling_error, saved_rows

pytestmark = [pytest.mark.long, pytest.mark.skipif(GPUS > 0, reason="tests/test_gpu.py has the real thing")]


@pytest.fixture
def cluster(monkeypatch):
    on_gpus = weight_sync.transports(Placement("cuda", 2, 2, True, 1, 1), 1)
    monkeypatch.setattr(weight_sync, "transports", lambda *_: list(on_gpus))
    with process_cluster("cpu") as cluster, in_place_of_ray(cluster):
        yield cluster


def assert_exact(run):
    replay = assert_matches_plain_torch(run)
    for step in range(1, 1 + len(run.metrics())):
        assert sampling_error(replay.at(step - 1), saved_rows(run, step), 0.9).max() < 1e-3


def test_each_engine_gets_its_own_learners_weights_and_so_does_its_replacement(
    cluster, train, monkeypatch, capsys
):
    sync, used = WorkerPools.sync, []

    def sync_and_kill(pools, version):
        sync(pools, version)
        used.append(pools.weight_sync.backend)
        if version == 1:
            pools.engines.workers[1].kill()

    monkeypatch.setattr(WorkerPools, "sync", sync_and_kill)
    workers = ["rollout.workers=2", "learner.workers=2", "learner.zero_stage=3"]
    assert_exact(train("cluster.mode=ray", *workers, "run.steps=3"))
    assert used == 3 * ["ipc"] and capsys.readouterr().err.count("Replacing it") == 1


def test_where_the_buffer_cannot_be_shared_the_weights_pass_through_main_memory(
    cluster, train, monkeypatch, capsys
):
    start, ours = cluster.worker, multiprocessing.current_process()
    monkeypatch.setattr(ours, "authkey", ours.authkey)  # which is put back afterwards

    def stranger(role):  # torch hands main memory only to a process that has the same key
        ours.authkey = role.kind.encode()
        return start(role)

    monkeypatch.setattr(cluster, "worker", stranger)
    assert_exact(train("cluster.mode=ray", "run.steps=2"))
    output = capsys.readouterr().err
    assert "weights cannot pass by ipc (AuthenticationError" in output and "so they pass by memory" in output
