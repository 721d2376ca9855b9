import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from pepo_launch.cli import main
from pepo_launch.jobs import export
from pepo_rl.runs.folder import RunFolder
from tests.folders import run_json
from tests.reference import load, sampling_error, saved_rows
from tests.tiny import TEMPLATE, save_tiny


@pytest.fixture(scope="module")
def trained(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "run"
    assert main(["train", *tiny_run(folder, "run.steps=2", "rollout.max_new_tokens=6")]) == 0
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return RunFolder(shutil.copytree(trained, tmp_path / "run"))


def tensors(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def same(ours, theirs):
    ours, theirs = tensors(ours), tensors(theirs)
    assert ours and ours.keys() == theirs.keys()
    return all(
        ours[name].dtype == theirs[name].dtype and torch.equal(ours[name], theirs[name]) for name in ours
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("lora", ["learner.lora_rank=0", "learner.lora_rank=2 learner.lora_alpha=6"])
def test_a_bf16_checkpoint_exports_in_shards_to_the_bits_that_were_synced(train, tmp_path, monkeypatch, lora):
    save_tiny(tmp_path / "untied", "qwen2", tied=False)
    run = train(
        f"model.path={tmp_path / 'untied'}", "model.dtype=bf16", "rollout.max_new_tokens=3", *lora.split()
    )
    monkeypatch.setattr("pepo_rl.model.write_weights.SHARD_BYTES", 100_000)
    out = tmp_path / "out"
    assert main(["export", str(run.checkpoints / "step-000001"), str(out)]) == 0
    assert same(out, run.model)
    sizes = [path.stat().st_size for path in out.glob("*.safetensors")]
    assert len(sizes) > 3 and max(sizes) < 102_000
    model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert model.dtype == torch.bfloat16 and not any(report.values())
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(model.get_parameter(name), tensors(tmp_path / "untied")[name].bfloat16())


def test_an_earlier_checkpoint_is_the_policy_that_sampled_the_next_step(run, workshop, tmp_path):
    assert main(["export", str(run.checkpoints / "step-000001"), str(tmp_path / "out")]) == 0
    rows = saved_rows(run, 2)
    assert sampling_error(load(tmp_path / "out"), rows, 0.9).max() < 1e-4
    assert sampling_error(load(run.model), rows, 0.9).max() > 1e-2
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE
    defaults = (folder / "generation_config.json" for folder in (tmp_path / "out", workshop / "model"))
    assert len({path.read_text() for path in defaults}) == 1


def test_a_run_gives_its_final_model_or_else_its_newest_whole_checkpoint(run, tmp_path, capsys):
    assert main(["export", str(run.path), str(tmp_path / "final")]) == 0
    assert same(tmp_path / "final", run.model)
    run.run_file.write_text(json.dumps(run_json(run) | {"status": "running"}))
    with export.model_folder(str(run.path)) as folder:
        assert same(folder, run.model)
    assert not folder.exists()

    (run.checkpoints / "step-000002" / "weights-00001.safetensors").write_bytes(b"cut short")
    before = contents(run.path)
    assert main(["export", str(run.path), str(tmp_path / "earlier")]) == 0
    said = capsys.readouterr()
    assert "step-000002 is damaged" in said.err and "step-000001 to" in said.out
    assert contents(run.path) == before


def test_adapters_are_never_merged_into_another_model(train, workshop, tmp_path, capsys):
    shutil.copytree(workshop / "model", tmp_path / "model")
    run = train(f"model.path={tmp_path / 'model'}", "learner.lora_rank=2", "rollout.max_new_tokens=2")
    save_tiny(tmp_path / "model", seed=1)
    assert main(["export", str(run.checkpoints / "step-000001"), str(tmp_path / "out")]) == 2
    assert "has changed" in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"model", "run"}


def test_mistakes_are_named_and_nothing_is_written(run, workshop, tmp_path, capsys):
    first, second, out = run.checkpoints / "step-000001", run.checkpoints / "step-000002", tmp_path / "out"
    shutil.copytree(first, tmp_path / "alone" / "copy")
    (second / "checkpoint.json").write_text("[]")
    before = contents(tmp_path)
    for words, message in [
        ([run.path], "two folders"),
        ([tmp_path / "absent", out], "there is no folder"),
        ([workshop / "model", out], "neither a run's folder nor"),
        ([run.path, tmp_path / "alone"], "exists already"),
        ([run.path, run.run_file], "exists already"),
        ([run.path, run.run_file / "below"], "could not be written"),
        ([run.path, run.model / "copy"], "the run's own folders"),
        ([second, out], "step-000002 is damaged"),
        ([tmp_path / "alone" / "copy", out], "needs its run's settings"),
    ]:
        assert main(["export", *map(str, words)]) == 2
        assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_it_loads_neither_ray_nor_deepspeed():
    code = "import sys, pepo_launch.jobs.export;"
    code += "sys.exit(bool({'ray', 'deepspeed', 'vllm'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
