"""The two benchmarks that must work when they are needed. No time is asserted."""

import json
import math
import subprocess
import sys
import warnings

import pytest

from benchmarks import gpu
from benchmarks.cluster import simulate
from benchmarks.time_to_score import Point, reached
from pepo_rl.model.self_check import passes
from tests.jobs import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_the_gpu_benchmark_runs_at_a_tiny_size_with_neither_ray_nor_vllm(tmp_path, monkeypatch):
    for name in ("ray", "vllm"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('it is not installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    output = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--tiny"], cwd=ROOT, capture_output=True, text=True
    )
    assert output.returncode == 0, output.stderr
    parts = {name: part for line in output.stdout.splitlines() for name, part in json.loads(line).items()}
    assert 0 < parts["tiny/learner"]["mfu"] < 1 and parts["tiny/learner"]["peak_gib"] > 0
    assert parts["tiny/hand_over"]["transport"] == ("ipc" if "kernels" in parts else "memory")
    assert parts["tiny/step"]["response_tokens"] > 64 and parts["tiny/step"]["logprob_mismatch"] < 0.05
    assert "vLLM" in parts["summary"]["left_out"][0] and parts["summary"]["fell_back"] == []


def test_a_score_is_reached_where_its_curve_first_crosses_it():
    curve = [
        Point(0, 0, 0.3),
        Point(100, 10, 0.5),
        Point(300, 20, 0.7),
        Point(400, 30, 0.5),
        Point(500, 40, 0.8),
    ]
    assert reached(curve, 0.6) == pytest.approx((200, 15)) and reached(curve, 0.9) == (math.inf, math.inf)


def test_it_fails_if_a_kernel_fell_back(tmp_path, monkeypatch, capsys):
    with pytest.warns(UserWarning) as caught:
        passes("A kernel", lambda: 1 / 0)
    [warning] = caught
    line = warnings.formatwarning(warning.message, warning.category, warning.filename, warning.lineno)
    (tmp_path / "learner-0.log").write_text(line)
    monkeypatch.setattr(gpu, "_measure", lambda *_: gpu.failed_self_checks(tmp_path))
    assert gpu.main(["--tiny"]) == 1
    assert '"fell_back": ["A kernel failed its self-check' in capsys.readouterr().out


@pytest.mark.vllm
@pytest.mark.long
def test_a_simulated_cluster_computes_tokens_twice_when_its_cache_fills():
    words = [
        "rollout.max_new_tokens=200",
        "data.max_prompt_tokens=200",
        "rollout.gpu_memory=0.05",
        "run.steps=2",
    ]
    ours = simulate(words, 2, "H200", 170, 0.5)
    assert ours["recomputed_share"] > 0.1
    assert ours["kv_peak"] > 0.5 and ours["response_length"] == pytest.approx(170, rel=0.05)
    assert ours["trained_share"] == pytest.approx(0.5, abs=0.15)
