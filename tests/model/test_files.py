"""Model folders as people really have them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from tokenizers import normalizers

from pepo_launch.cli import main
from pepo_rl.data.prompts import PromptRenderer
from pepo_rl.model.files import ModelFiles
from tests.tiny import BOS, END, save_tiny, tiny_tokenizer


def test_a_byte_level_tokenizer_labelled_as_llamas_keeps_its_spaces_and_so_does_its_copy(tmp_path):
    save_tiny(tmp_path, "llama")
    file = tmp_path / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}))
    ModelFiles(tmp_path).describe(tmp_path / "copy", "fp32")
    messages = [{"role": "user", "content": "What is 2 + 4?"}]
    for model in map(ModelFiles, (tmp_path, tmp_path / "copy")):
        ids = PromptRenderer(model.tokenizer).ids(messages)
        assert ids.tolist() == PromptRenderer(tiny_tokenizer()).ids(messages).tolist()
        assert model.decode(ids) == "u:What is 2 + 4?a:"


def test_special_tokens_inside_a_response_reach_the_reward(tmp_path):
    save_tiny(tmp_path)
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<answer>", "</answer>"]})
    tokenizer.save_pretrained(tmp_path)
    ids = [BOS, *tokenizer.encode("<answer>6</answer>", add_special_tokens=False), END]
    assert len(ids) == 5 and ModelFiles(tmp_path).decode(np.array(ids)) == "<answer>6</answer>"


def renamed(folder, change):
    weights = load_file(folder / "model.safetensors")
    save_file({change(name): weight for name, weight in weights.items()}, folder / "model.safetensors")


def compiled(folder):
    renamed(folder, lambda name: f"_orig_mod.{name}")


def cut(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


def resized(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 64}))


def without_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


def lowercasing(folder):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (compiled, "of its weights, such as model.embed_tokens.weight; it has names such as _orig_mod."),
        (cut, "model.safetensors is damaged"),
        (resized, "but its config says (64, 128)"),
        (without_tokenizer, "has no tokenizer"),
        (lowercasing, "does not give a prompt back"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.long
def test_every_command_refuses_it(workshop, tiny_run, tmp_path, capsys, damage, message):
    damage(shutil.copytree(workshop / "model", tmp_path / "model"))
    words = tiny_run(tmp_path / "run", f"model.path={tmp_path / 'model'}", "data.eval=auto")
    for command in (["train"], ["eval"], ["analyze", "position"]):
        assert main([*command, *words]) == 2
        assert message in capsys.readouterr().err


def test_weights_saved_without_their_head_and_its_prefix_are_taken(workshop, train, tmp_path):
    renamed(shutil.copytree(workshop / "model", tmp_path / "model"), lambda name: name.removeprefix("model."))
    assert (
        train(f"model.path={tmp_path / 'model'}").metrics()[0]["loss"]
        == train(name="plain").metrics()[0]["loss"]
    )


def test_a_cut_final_model_is_not_exported(train, tmp_path, capsys):
    cut((run := train()).model)
    assert main(["export", str(run.path), str(tmp_path / "out")]) == 2
    assert "step-000001 in its place" in capsys.readouterr().err and not (tmp_path / "out").exists()
