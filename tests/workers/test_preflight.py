"""What is checked before a worker starts, and what a cluster's faults are told as. GPUs are made up."""

import json
import os
import re
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch

from benchmarks.synthetic import describe_model
from pepo_launch.settings.compose import load_config
from pepo_rl.config.diff import decisive, flatten
from pepo_rl.errors import UserError
from pepo_workers.cluster import environment
from pepo_workers.cluster.workers import Role
from pepo_workers.planning import hardware, preflight
from pepo_workers.planning.footprint import Footprint
from pepo_workers.planning.hardware import CARDS, GIB, Card, Hardware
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
    monkeypatch.setattr(hardware, "main_memory", lambda: GIB)
    assert not train(status=2).path.exists()
    assert "run.check_memory=false starts all the same" in capsys.readouterr().err
    train("run.check_memory=false")
    train()  # it is finished, and needs nothing


@pytest.fixture
def fitted(tmp_path, caplog, monkeypatch):
    """The settings that a run would start with, and the share of a GPU that it would use."""
    monkeypatch.setattr(preflight.log, "handlers", [caplog.handler])
    caplog.set_level("INFO", preflight.log.name)

    def fit(recipe, card, words="", gpus=2, ram=512 * GIB):
        devices = Hardware(gpus, 16, card=CARDS[card], host_memory=ram)
        model = describe_model("qwen3_4b" if "4b" in recipe else "qwen3_1_7b", tmp_path / recipe)
        config, placement = place(load_config([f"recipe={recipe}", *words.split()]), devices, model)
        made = preflight.fit_memory(config, placement, devices, model, config.data.max_prompt_tokens)
        assert decisive(flatten(asdict(config))) == decisive(flatten(asdict(made)))
        memory = devices.card.memory
        return made, max(Footprint(made, model).on_gpus(memory, placement.shared)) / memory

    return fit


def test_a_run_that_fits_is_left_as_it_is(fitted, caplog):
    config, _ = fitted("qwen3_4b", "H200")
    assert config.learner.max_tokens_per_micro_batch == 8192 and not config.learner.activation_checkpointing
    assert not caplog.text


def test_the_4b_recipe_makes_room_on_two_h100s_and_says_so(fitted, caplog):
    config, share = fitted("qwen3_4b", "H100")
    assert share <= 0.9 and config.learner.workers == 2
    assert "learner.max_tokens_per_micro_batch=6144" in caplog.text and "changes no result" in caplog.text


def test_it_recomputes_no_more_layers_than_it_must(fitted):
    config, share = fitted("qwen3_1_7b", "L40S", gpus=1)
    layers = config.learner.checkpointed_layers
    assert config.learner.activation_checkpointing and 0 < layers < 28 and share <= 0.9
    fewer = f"learner.activation_checkpointing=true learner.checkpointed_layers={layers - 1}"
    fewer += " learner.max_tokens_per_micro_batch=6144 run.check_memory=false"
    assert fitted("qwen3_1_7b", "L40S", fewer, gpus=1)[1] > 0.9


def test_an_engine_that_was_given_too_much_gets_less(fitted):
    config, share = fitted("qwen3_1_7b", "H100", "rollout.gpu_memory=0.95")
    assert 0.8 < config.rollout.gpu_memory < 0.9 and share <= 0.9


def test_a_refusal_names_only_remedies_that_fit(fitted):
    with pytest.raises(UserError, match="estimated to need") as refusal:
        fitted("qwen3_4b", "4090", "cluster.share_devices=true")
    remedies = re.search(r"; set (.*), or use", str(refusal.value))[1].split(" or ")
    assert remedies == ["learner.offload_optimizer=true learner.zero_stage=3"]  # LoRA leaves vLLM no cache
    for remedy in remedies:
        assert fitted("qwen3_4b", "4090", f"cluster.share_devices=true {remedy}")[1] <= 0.9


def test_shorter_responses_are_advised_only_with_what_else_they_need(fitted):
    with pytest.raises(
        UserError, match=r"; lower rollout.max_new_tokens.*, and set learner.lora_rank=32, or"
    ):
        fitted("qwen3_4b", "4090", gpus=1)
    fitted(
        "qwen3_4b",
        "4090",
        "rollout.max_new_tokens=256 data.max_prompt_tokens=256 learner.lora_rank=32",
        gpus=1,
    )
    with pytest.raises(UserError, match=r"engine's turn .*; lower rollout.max_new_tokens"):
        fitted("qwen3_4b", "4090", "learner.lora_rank=32", gpus=1)


def test_host_ram_is_checked_on_gpus_too(fitted):
    """Two ranks pin 3 × 8 GiB each, two engines park 7.5 GiB each, and a checkpoint takes a quarter."""
    fitted("qwen3_4b", "H200", ram=96 * GIB)
    with pytest.raises(UserError, match=r"host RAM is estimated to need 84\.0 GiB, of 64\.0; .*--mem"):
        fitted("qwen3_4b", "H200", ram=64 * GIB)


@pytest.mark.parametrize(
    ("gpus", "words", "problems", "expected"),
    [
        (1, "recipe=single_gpu", 1, []),
        (1, "recipe=single_gpu", 143, ["each evaluation"]),
        (0, "recipe=general", 0, ["Use a GPU, or lower rollout.max_new_tokens (1024)"]),
        (0, "recipe=quickstart", 0, []),
    ],
)
def test_a_slow_step_or_evaluation_is_announced(tmp_path, monkeypatch, gpus, words, problems, expected):
    devices, model = Hardware(gpus, 2, card=CARDS["4090"]), describe_model("qwen3_1_7b", tmp_path / "model")
    warnings = []
    monkeypatch.setattr(preflight, "measured_core", lambda: Card("CPU", GIB, 1e10, 7e10, 7e10, 1e10))
    monkeypatch.setattr(preflight.log, "warning", lambda text, *values: warnings.append(text % values))
    config, placement = place(load_config([words]), devices, model)
    preflight.announce_slowness(config, placement, devices, model, problems, 16 * problems)
    assert len(warnings) == len(expected) and all(map(str.__contains__, warnings, expected))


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
