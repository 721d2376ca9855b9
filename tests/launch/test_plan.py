import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from pepo_launch.cli import main
from pepo_launch.compose import load_config, saved_config
from pepo_workers.footprint import Footprint

# The shapes of the paper's models: hidden, intermediate, layers, heads and vocabulary.
SHAPES = {
    "qwen3_1_7b": ("qwen3", 2048, 6144, 28, 16, 151936),
    "qwen3_4b": ("qwen3", 2560, 9728, 36, 32, 151936),
    "llama3_2_3b": ("llama", 3072, 8192, 28, 24, 128256),
}


def model_config(name, tied=True):
    kind, *sizes = SHAPES[name]
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    common = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
    return AutoConfig.for_model(
        kind, tie_word_embeddings=tied, **dict(zip(keys, sizes, strict=True)), **common
    )


@pytest.fixture
def plan(tmp_path, capsys):
    def command(model, words, status=0):
        model_config(model).save_pretrained(tmp_path / "model")  # no weights and no tokenizer
        folders = [f"model.path={tmp_path / 'model'}", f"run.dir={tmp_path / 'run'}"]
        assert main(["plan", *folders, *words.split()]) == status
        assert not (tmp_path / "run").exists()
        return "".join(capsys.readouterr()).partition("Disk")[0]

    return command


@pytest.mark.parametrize("engine", ["auto", "transformers"])
@pytest.mark.parametrize(
    "recipe, model, gpus",
    [
        *[(name, name, "--gpus 2 --gpu-gib 140") for name in SHAPES],
        ("single_stream", "qwen3_4b", "--gpus 2 --gpu-gib 140"),
        ("livecodebench", "qwen3_4b", "--gpus 2 --gpu-gib 140"),
        ("single_gpu", "qwen3_1_7b", "--gpus 1 --gpu-gib 22"),
    ],
)
def test_each_recipe_is_estimated_to_fit_its_gpus(plan, recipe, model, gpus, engine):
    text = plan(model, f"recipe={recipe} rollout.engine={engine} {gpus}")
    assert "Warning" not in text, text
    assert ("taking turns" in text) == (recipe == "single_gpu")


def test_the_batch_and_what_will_not_fit(plan):
    text = plan("qwen3_4b", "recipe=qwen3_4b rollout.prompts_per_step=60 --gpus 2 --gpu-gib 40")
    assert "60 prompts × 8 = 480 responses, at most 1,966,080 tokens" in text
    assert "8, of 56 or 64 responses" in text
    assert "will not fit; lower learner.max_tokens_per_micro_batch" in text
    assert "raise rollout.gpu_memory" in plan("qwen3_4b", "recipe=qwen3_4b --gpus 2 --gpu-gib 8")
    assert "40,960 positions" in plan("qwen3_4b", "rollout.max_new_tokens=40000")
    assert "need 5 GPUs" in plan("qwen3_4b", "learner.workers=4 --gpus 2 --gpu-gib 80", status=2)
    assert "needs --gpus" in plan("qwen3_4b", "--gpus 0 --gpu-gib 80", status=2)


def test_a_sweeps_disk_is_the_sum_of_its_cells(tmp_path, capsys):
    model_config("qwen3_4b").save_pretrained(tmp_path)

    def planned(*words):
        common = ["recipe=qwen3_4b", f"model.path={tmp_path}", f"run.dir={tmp_path / 'runs'}"]
        assert main(["plan", *common, *words, "--gpus", "2", "--gpu-gib", "40"]) == 0
        cells, _, disk = capsys.readouterr().out.partition("Disk")
        return cells, float(re.search(r"at most ([\d,.]+) GiB", disk)[1].replace(",", ""))

    texts, alone = zip(*(planned(f"learner.lora_rank={rank}") for rank in (0, 32)), strict=True)
    cells, total = planned("learner.lora_rank=0,32", "-m", "seed=0,1,2", "hydra/launcher=submitit_slurm")
    assert alone[0] > 2 * alone[1] and total == pytest.approx(3 * sum(alone), abs=0.4)
    assert cells.count("at most") == 6 and cells.count("Warning") == 3 * "".join(texts).count("Warning") > 0
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("name, tied", [("qwen3_4b", True), ("llama3_2_3b", False)])
def test_the_parameter_count_is_the_real_models(name, tied):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(model_config(name, tied))
    assert Footprint(load_config(["model.dtype=fp32"]), model.config).parameters == pytest.approx(
        model.num_parameters(), rel=1e-5
    )


@pytest.mark.parametrize("rank", [0, 16])
def test_the_disk_estimate_is_a_real_runs(train, rank):
    run = train(f"learner.lora_rank={rank}")
    disk = Footprint(saved_config(run.settings()), AutoConfig.from_pretrained(run.model)).disk()
    for estimate, folder in ((disk.checkpoints, run.checkpoints), (disk.model, run.model)):
        assert estimate == pytest.approx(
            sum(f.stat().st_size for f in folder.rglob("*.safetensors")), rel=0.02
        )
