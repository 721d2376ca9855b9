import os

import psutil
import pytest

from pepo_rl.system import resources


@pytest.mark.parametrize(
    ("cpu", "cores"), [(None, 8), ("max 100000", 8), ("250000 100000", 2), ("50000 100000", 1), ("99 1", 8)]
)
def test_cores_keep_to_a_containers_quota(tmp_path, monkeypatch, cpu, cores):
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    if cpu:
        (tmp_path / "cpu.max").write_text(cpu + "\n")
    assert resources.count_cores() == cores


def test_memory_keeps_to_a_containers_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    for limit, expected in (("max", psutil.virtual_memory().total), ("4096", 4096)):
        (tmp_path / "memory.max").write_text(limit + "\n")
        assert resources.main_memory() == expected
