import os

import psutil
import pytest

from pepo_rl.system import resources

ALL = psutil.virtual_memory().total
NO_LIMIT_IN_V1 = 9223372036854771712
# Each has /proc/self/cgroup, the files under /sys/fs/cgroup, and the cores and bytes that they allow.
MACHINES = {
    "no cgroups": (None, {}, 8, ALL),
    "no limits": ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 8, ALL),
    "more than the host has": ("0::/", {"cpu.max": "99 1", "memory.max": 2 * ALL}, 8, ALL),
    "a container": ("0::/", {"cpu.max": "250000 100000", "memory.max": 4096}, 2, 4096),
    "half a core": ("0::/", {"cpu.max": "50000 100000"}, 1, ALL),
    "Slurm on v2": (
        "0::/slurm:a/job_7/step_0/task_0",
        {
            "slurm:a/memory.max": 9000,
            "slurm:a/cpu.max": "300000 100000",
            "slurm:a/job_7/memory.max": 4096,
            "slurm:a/job_7/step_0/memory.max": 8192,
            "slurm:a/job_7/step_0/task_0/memory.max": "max",
            "slurm:a/job_8/memory.max": 1,
        },
        3,
        4096,
    ),
    "Slurm on v1": (
        "5:memory:/slurm/job_7/step_0\n4:cpuset:/other\n3:cpu,cpuacct:/slurm/job_7\n0::/",
        {
            "memory/memory.limit_in_bytes": NO_LIMIT_IN_V1,
            "memory/slurm/job_7/memory.limit_in_bytes": 4096,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": NO_LIMIT_IN_V1,
            "cpu/slurm/cpu.cfs_quota_us": 200000,
            "cpu/slurm/cpu.cfs_period_us": 50000,
            "cpu/slurm/job_7/cpu.cfs_quota_us": -1,
            "cpu/slurm/job_7/cpu.cfs_period_us": 100000,
            "cpu/other/cpu.cfs_quota_us": 1,
            "cpu/other/cpu.cfs_period_us": 1,
        },
        4,
        4096,
    ),
    "Docker on v1, which mounts its own cgroup as the root": (
        "5:memory:/docker/3db1",
        {"memory/memory.limit_in_bytes": 4096},
        8,
        4096,
    ),
}


@pytest.mark.parametrize(("membership", "files", "cores", "memory"), MACHINES.values(), ids=MACHINES)
def test_the_least_limit_above_the_process_counts(tmp_path, monkeypatch, membership, files, cores, memory):
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (resources.count_cores(), resources.main_memory()) == (cores, memory)
