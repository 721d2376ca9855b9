from dataclasses import replace

import pytest

from pepo_launch.cli import main
from pepo_launch.doctor import examination
from pepo_rl.rollout.generation import Generator
from pepo_workers.learner.zero import Zero

INLINE = [
    "cluster.mode=inline",
    "rollout.engine=transformers",
    "rollout.cpu_cache_gib=0.05",
    "model.dtype=fp32",
]
CHECKS = ["train", "generate", "logprobs", "entropies", "grade", "update", "sync", "resume", "learner"]


@pytest.fixture
def examine(tmp_path, capsys, monkeypatch):
    def run(*words):
        monkeypatch.setenv("NCCL_DEBUG_FILE", "/logs/hf_notForABugReport")
        monkeypatch.setenv("HF_TOKEN", "hf_notForABugReport")
        status = main(["doctor", f"run.dir={tmp_path / 'runs' / 'mine'}", *words])
        out = capsys.readouterr().out
        assert "NCCL_DEBUG_FILE=/logs/***" in out
        verdicts = [line.split()[:2] for line in out.splitlines() if line.startswith(("pass ", "FAIL "))]
        return (
            status,
            [name for _, name in verdicts],
            [name for word, name in verdicts if word == "FAIL"],
            out,
        )

    return run


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(examination, "_math_verifier", str)  # seconds of imports


def test_a_sound_install_passes_and_nothing_is_left(examine, tmp_path):
    of_the_task = ["rollout.tools=[my.py:search]", "rollout.environment=my.py:Game", "rollout.stop=[a,e]"]
    status, checks, failed, out = examine(*INLINE, *of_the_task)
    assert (status, checks, failed) == (0, CHECKS, [])
    assert all(f"\n{label} " in f"\n{out}" for label in ("versions", "devices", "placement", "sandbox"))
    assert not list(tmp_path.iterdir())


def test_faults_that_no_run_would_notice_fail_their_own_checks(examine, quick, tmp_path, monkeypatch):
    step, init = Zero.step, Generator.__init__
    monkeypatch.setattr(Zero, "step", lambda self, denominator, lr: step(self, 2 * denominator, lr))
    monkeypatch.setattr(
        Generator,
        "__init__",
        lambda self, engines, rewards, decode, *rest: init(
            self, engines, rewards, lambda i: decode(i[1:]), *rest
        ),
    )
    monkeypatch.setenv("PATH", "")  # and so no bwrap
    status, _, failed, _ = examine(*INLINE, "reward=code")
    assert (status, failed) == (1, ["sandbox", "grade", "update", "resume"])
    assert list(tmp_path.glob(".pepo-doctor-*/run/metrics.jsonl"))


def test_wrong_entropies_and_a_lost_optimizer_state_fail(examine, quick, monkeypatch):
    from pepo_launch.jobs import training as job

    open_pools = job.open_pools
    monkeypatch.setattr(
        job,
        "open_pools",
        lambda c, p, spec, logs: open_pools(c, p, replace(spec, entropy_temperature=0.9), logs),
    )
    monkeypatch.setattr(Zero, "set_update_count", lambda self, count: None)
    assert examine(*INLINE)[2] == ["entropies", "resume", "learner"]


def test_a_sync_that_does_nothing_fails(examine, quick, monkeypatch):
    from pepo_workers.cluster.pools import WorkerPools

    monkeypatch.setattr(WorkerPools, "sync", lambda self, version: self.engines_turn())
    assert examine(*INLINE)[2] == ["train", "sync", "resume", "learner"]


@pytest.mark.cluster
@pytest.mark.vllm
@pytest.mark.timeout(1800)
def test_it_passes_on_ray_and_vllm(examine):
    status, checks, _, out = examine("rollout.engine=vllm", "rollout.cpu_cache_gib=1")
    print(out)
    assert (status, checks) == (0, CHECKS)
