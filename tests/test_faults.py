"""Runs on Ray whose processes are killed, frozen and signalled at chosen moments."""

import os
import shutil
import subprocess

import pytest
import torch

from benchmarks.sabotage import Fault, read_plan
from pepo_rl.runs.folder import RunFolder
from tests.jobs import on_cpus_or, started
from tests.reference import Replay, assert_matches_plain_torch, sampling_error, saved_rows, saved_tensors

pytestmark = pytest.mark.slow
APART = "cluster.share_devices=false"


def final_weights(folder):
    return saved_tensors(max(folder.checkpoints.glob("step-*")), "weights")


@pytest.mark.long
def test_a_deterministic_run_ends_with_the_same_weights_whatever_befalls_it(tiny_run, tmp_path):
    on_cpus_or(2)
    settings = [
        APART,
        "run.deterministic=true",
        "run.steps=9",
        "checkpoint.every=2",
        "learner.updates_per_step=2",
    ]
    settings += ["data.eval=auto", "eval.every=3", "checkpoint.final=true"]
    faults = [
        Fault("engine", "generation", 2),
        Fault("reward", "generation", 3, moment=0.9),
        Fault("learner", "sync", 3),
        Fault("job", "update", 5, signal="SIGTERM"),
    ]
    with (
        started(tiny_run, tmp_path / "unbroken", *settings) as unbroken,  # beside it, on the same machine
        started(tiny_run, tmp_path, *settings, faults=faults) as job,
    ):
        assert job.watch() == 75, job.output
        assert not job.survivors() and unbroken.watch() == 0, unbroken.output
    for message in ("engine 0 failed", "learner 0 failed", "Resuming after step 2", "stopped by SIGTERM"):
        assert message in job.output
    assert "Traceback" not in job.output and not read_plan(tmp_path / "plan.json")
    assert job.folder.facts()["status"] == "unfinished" and (job.folder.checkpoints / "step-000005").is_dir()

    with started(tiny_run, tmp_path, *settings, faults=[Fault("driver", "save", 8, moment=0.5)]) as job:
        assert job.watch() == -9, job.output
        assert len(job.processes) > 6 and not job.survivors(seconds=30)
        assert job.homes and not any(map(os.path.exists, job.homes))
    with started(tiny_run, tmp_path, *settings) as job:
        assert job.watch() == 0, job.output

    assert [line["step"] for line in job.folder.metrics()] == list(range(1, 10))
    assert job.folder.scores() == unbroken.folder.scores()
    torch.testing.assert_close(final_weights(job.folder), final_weights(unbroken.folder), rtol=0, atol=0)
    assert_matches_plain_torch(job.folder)


@pytest.mark.long
def test_a_replaced_engine_samples_from_the_last_sync_though_the_learner_has_moved(tiny_run, tmp_path):
    on_cpus_or(2)
    settings = [APART, "run.steps=5", "learner.updates_per_step=4", "cluster.max_restarts=2"]
    # One group at a time, each of which takes longer than an update.
    settings += ["rollout.max_sequences=2", "rollout.group_size=8", "rollout.max_new_tokens=60"]
    faults = [Fault("engine", "update", 2), Fault("engine", "sync", 3), Fault("engine", "generation", 5)]
    with started(tiny_run, tmp_path, *settings, faults=faults) as job:
        assert job.watch() == 1, job.output
        assert not job.survivors()
    assert job.output.count("Replacing it") == 2 and "Resuming" not in job.output
    assert "pepo: engine 0 failed" in job.output and "cluster.max_restarts=2" in job.output
    assert job.folder.metrics()[1]["rollout_seconds"] > 2 * job.folder.metrics()[0]["rollout_seconds"]
    assert "raylet" not in job.output
    replay = Replay(job.folder)
    for step in (2, 4):
        rows = saved_rows(job.folder, step)
        assert len(rows) == 32 and {row["policy_version"] for row in rows} == {step - 1}
        assert sampling_error(replay.at(step - 1), rows, 0.9)[0] < 1e-3


@pytest.mark.cluster
@pytest.mark.parametrize("victim", ["engine", "learner"])
@pytest.mark.long
def test_a_frozen_worker_is_given_up_on(tiny_run, tmp_path, victim):
    """Within the minute after which Ray itself would notice, as it would not if only a thread were stuck."""
    faults = [Fault(victim, "generation", 2, signal="SIGSTOP")]
    with started(tiny_run, tmp_path, "run.steps=3", "cluster.timeout_minutes=0.75", faults=faults) as job:
        assert job.watch() == 0, job.output
        assert not job.survivors()
    assert f"{victim} 0 failed: it did not answer" in job.output
    assert_matches_plain_torch(job.folder)


@pytest.mark.cluster
@pytest.mark.long
def test_killing_one_job_leaves_its_neighbour(tiny_run, tmp_path):
    with (
        started(tiny_run, tmp_path / "a", "run.steps=10000") as first,
        started(tiny_run, tmp_path / "b", "run.steps=10000") as second,
    ):
        assert all(job.watch(until=job.folder.metrics) is None for job in (first, second))
        first.driver.kill()
        assert not first.survivors(seconds=30)
        done = len(second.folder.metrics())
        assert second.watch(until=lambda: len(second.folder.metrics()) > done + 2) is None
        assert "Warning" not in second.output


@pytest.mark.vllm
@pytest.mark.cluster
@pytest.mark.long
def test_a_vllm_run_starts_with_no_network_a_read_only_home_and_one_core(tiny_run, tmp_path):
    if not shutil.which("bwrap") or subprocess.run(["bwrap", "--dev-bind", "/", "/", "true"]).returncode:
        pytest.skip("needs bubblewrap")
    (home := tmp_path / "home").mkdir()
    core = max(os.sched_getaffinity(0))
    prefix = [
        "taskset",
        "-c",
        str(core),
        "bwrap",
        "--dev-bind",
        "/",
        "/",
        "--unshare-net",
        "--die-with-parent",
    ]
    prefix += ["--ro-bind", str(home), str(home), "--setenv", "HOME", str(home)]
    settings = ["rollout.engine=vllm", "method=pespo", "advantage.first_pass=2", "advantage.cache_dir=null"]
    with started(tiny_run, tmp_path, *settings, prefix=prefix) as job:
        assert job.watch() == 0, job.output
    assert job.cores == {core} and job.folder.facts()["placement"]["engine_threads"] == 1
    assert sampling_error(Replay(job.folder).at(0), saved_rows(job.folder, 1), 0.9).max() < 1e-3


@pytest.mark.vllm
@pytest.mark.cluster
@pytest.mark.long
def test_a_deterministic_vllm_run_repeats_across_a_kill(tiny_run, tmp_path):
    settings = [
        "rollout.engine=vllm",
        "run.deterministic=true",
        "run.steps=5",
        "data.eval=auto",
        "eval.every=2",
    ]
    settings += [f"data.system_prompt={'Think. ' * 12}"]  # which the prefix cache shares between problems
    for name, faults, status in (("a", [], 0), ("b", [Fault("driver", "sync", 3)], -9), ("b", [], 0)):
        with started(tiny_run, tmp_path / name, *settings, faults=faults) as job:
            assert job.watch() == status, job.output
    assert "Resuming after step 2" in job.output
    ours, theirs = (final_weights(RunFolder(tmp_path / name / "run")) for name in "ab")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
