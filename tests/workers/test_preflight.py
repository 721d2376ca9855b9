"""What is checked before a worker starts, and what a cluster's faults are told as. GPUs are made up."""

import json
import os
from types import SimpleNamespace

import pytest
import torch

from benchmarks.synthetic import describe_model
from pepo_launch.settings.compose import load_config
from pepo_rl.errors import UserError
from pepo_workers.cluster import environment
from pepo_workers.cluster.workers import Role
from pepo_workers.jobs import training as job
from pepo_workers.planning import hardware, preflight
from pepo_workers.planning.hardware import CARDS, GIB, Hardware
from pepo_workers.planning.planner import place


@pytest.fixture
def gpu(monkeypatch):
    def install(properties):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(hardware, "_ask_driver", lambda _: "550.54.15\n550.54.15\n")

    return install


def too_old(_):
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update it")


def card(name, major, minor):
    return lambda _: SimpleNamespace(name=name, major=major, minor=minor, total_memory=16 * GIB)


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        (too_old, "driver 580 or later, and the driver here is 550.54.15"),
        (card("Tesla V100", 7, 0), "capability 7.0, and this torch needs 7.5"),
        (card("Tesla T4", 7, 5), "set model.dtype=fp32"),
    ],
    ids=["driver", "card", "bf16"],
)
def test_the_driver_and_the_card(gpu, properties, message):
    gpu(properties)
    with pytest.raises(UserError, match=message):
        place(load_config([]), hardware.local_hardware())


def test_a_run_that_will_not_fit_is_refused_unless_told(train, monkeypatch, capsys):
    monkeypatch.setattr(preflight, "main_memory", lambda: GIB)
    assert not train(status=2).path.exists()
    assert "run.check_memory=false starts all the same" in capsys.readouterr().err
    train("run.check_memory=false")
    train()  # it is finished, and needs nothing


def test_the_4b_recipe_fits_two_h200s_and_not_two_l40s(tmp_path):
    def check(name):
        devices, model = Hardware(2, 16, card=CARDS[name]), describe_model("qwen3_4b", tmp_path / name)
        preflight.check_memory(*place(load_config(["recipe=qwen3_4b"]), devices, model), devices, model, 500)

    check("H200")
    with pytest.raises(UserError, match=r"estimated to need .* lower learner\.max_tokens_per_micro_batch"):
        check("L40S")


@pytest.mark.parametrize(("problems", "warns"), [(1, False), (143, True)])
def test_a_slow_evaluation_is_announced(tmp_path, monkeypatch, problems, warns):
    devices, model = Hardware(1, 8, card=CARDS["4090"]), describe_model("qwen3_1_7b", tmp_path / "model")
    config, placement = place(load_config(["recipe=single_gpu"]), devices, model)
    corpus, warnings = SimpleNamespace(evals={"aime24": range(problems)}), []
    monkeypatch.setattr(job.log, "warning", lambda *parts: warnings.append(parts))
    job._warn_of_slow_evaluations(
        job.Inputs(config, placement, SimpleNamespace(config=model), corpus), devices
    )
    assert bool(warnings) == warns


def test_compile_caches_are_the_nodes_own_unless_set(monkeypatch, tmp_path):
    monkeypatch.setattr(environment, "_short_temp", lambda: str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", "mine")
    monkeypatch.delenv("VLLM_CACHE_ROOT", raising=False)
    assert environment.compile_caches() == {"VLLM_CACHE_ROOT": f"{tmp_path}/pepo-cache-{os.getuid()}/vllm"}


def test_the_users_threads_are_kept_but_not_those_that_ray_gives_a_job(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert environment.chosen_threads() == "3"
    for runtime, expected in (({}, None), ({"env_vars": {"OMP_NUM_THREADS": "5"}}, "5")):
        monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"runtime_env": runtime}))
        assert environment.chosen_threads() == expected


def test_nccls_remedy_is_kept(tmp_path):
    cause = "NCCL error\nLast error:\nSet NCCL_NVLS_ENABLE=0.\nException raised from f\nframe #0"
    assert "Set NCCL_NVLS_ENABLE=0. Its log is" in str(
        Role("learner", 0, tmp_path).failed(cause, starting=True)
    )
