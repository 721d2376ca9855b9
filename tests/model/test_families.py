"""Real steps on tiny models of each family. `make test-families` runs those on vLLM and on two ranks."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from pepo_launch.cli import main
from tests import families
from tests.jobs import started
from tests.reference import assert_matches_plain_torch, sampling_error, saved_rows, saved_tensors

pytestmark = pytest.mark.slow


def assert_exact(run):
    replay = assert_matches_plain_torch(run)
    assert sampling_error(replay.at(0), saved_rows(run, 1), 0.9).max() < 1e-3
    assert sampling_error(replay.at(0), saved_rows(run, 2), 0.9)[0] > 1e-2
    assert sampling_error(replay.at(1), saved_rows(run, 2), 0.9).max() < 1e-3


@pytest.mark.parametrize("name", families.cases(families.FAMILIES, "gemma3", "qwen3_moe", "qwen3_5_text"))
def test_a_family_trains_exactly_and_is_exported_whole(train, tmp_path, capsys, name):
    path = families.save_family(tmp_path / "model", name)
    Path(path, "preprocessor_config.json").write_text("{}")
    run = train(f"model.path={path}", "run.steps=2")
    assert ("one sequence at a time" in "".join(capsys.readouterr())) == (name in families.ALONE)
    assert_exact(run)

    assert main(["export", str(run.checkpoints / "step-000002"), str(tmp_path / "out")]) == 0
    start, end, exported = (
        load_file(Path(folder, "model.safetensors")) for folder in (path, run.model, tmp_path / "out")
    )
    torch.testing.assert_close(exported, end, rtol=0, atol=0)
    assert {name: tensor.shape for name, tensor in end.items()} == {n: t.shape for n, t in start.items()}
    tower = [key for key in start if "vis" in key or "projector" in key]
    assert bool(tower) == (name in ("gemma3", "qwen3_5"))
    assert all(torch.equal(start[key], end[key]) for key in tower)
    assert (run.model / "preprocessor_config.json").is_file()


@pytest.mark.families
def test_a_tied_head_that_was_saved_twice_is_not_exported_stale(train, tmp_path):
    path = Path(families.save_family(tmp_path / "model", "qwen3_5"), "model.safetensors")
    weights = load_file(path)
    weights["lm_head.weight"] = weights["model.language_model.embed_tokens.weight"].clone()
    save_file(weights | {"mtp.fc.weight": torch.ones(3)}, path, {"format": "pt"})
    run = train(f"model.path={path.parent}", "run.steps=2")
    assert load_file(run.model / path.name).keys() == weights.keys() - {"lm_head.weight"} | {"mtp.fc.weight"}
    assert_exact(run)


def test_a_missing_expert_is_named(train, tmp_path, capsys):
    path = Path(families.save_family(tmp_path / "model", "qwen3_moe"), "model.safetensors")
    weights = load_file(path)
    del weights["model.layers.1.mlp.experts.7.up_proj.weight"]
    save_file(weights, path, {"format": "pt"})
    train(f"model.path={path.parent}", status=2)
    assert "31 of the 32 parts of model.layers.1.mlp.experts.gate_up_proj" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5"])
@pytest.mark.families
def test_a_family_resumes(train, tmp_path, name):
    path = families.save_family(tmp_path / "model", name)
    train(f"model.path={path}")
    assert_exact(train(f"model.path={path}", "run.steps=2"))


def on_ray(tiny_run, tmp_path, path, *words):
    with started(tiny_run, tmp_path, f"model.path={path}", "run.steps=2", *words) as job:
        assert job.watch() == 0, job.output
    assert_exact(job.folder)
    return job.folder


@pytest.mark.families
@pytest.mark.vllm
@pytest.mark.parametrize(
    "name",
    ["gemma3_text", "olmo2", "smollm3", "phi3", "granitemoehybrid", "granitemoehybrid+mamba", "qwen3_moe"],
)
def test_a_family_trains_exactly_with_vllm(tiny_run, tmp_path, name):
    on_ray(tiny_run, tmp_path, families.save_family(tmp_path / "model", name), "rollout.engine=vllm")


@pytest.mark.families
@pytest.mark.vllm
def test_inline_refuses_a_family_whose_classes_vllm_would_alter(tiny_run, tmp_path):
    words = f"model.path={families.save_family(tmp_path / 'model', 'olmo2')}", "rollout.engine=vllm"
    with started(tiny_run, tmp_path, *words, "cluster.mode=inline") as job:
        assert job.watch() == 2 and "set cluster.mode=ray" in job.output


@pytest.mark.families
@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5"])
def test_zero_3_on_two_ranks(tiny_run, tmp_path, name):
    """Among so many experts, some get no token on one rank, and some on either."""
    many = (
        {"num_experts": 256, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
        if name == "qwen3_moe"
        else {}
    )
    path = families.save_family(tmp_path / "model", name, **many)
    words = (
        "learner.workers=2 learner.zero_stage=3 learner.activation_checkpointing=true rollout.group_size=3"
    )
    run = on_ray(tiny_run, tmp_path, path, *words.split(), "rollout.prompts_per_step=3")
    if many:
        moments = saved_tensors(run.checkpoints / "step-000002", "exp_avg")
        assert 0 < moments["model.layers.1.mlp.experts.down_proj"].flatten(1).any(1).sum() < 256
