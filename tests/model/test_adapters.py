import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from pepo_launch.cli import main
from pepo_rl.errors import UserError
from pepo_rl.model.adapters import Update, whole_model, write_adapter
from pepo_rl.model.files import locate_tokenizer
from tests import families
from tests.reference import load, sampling_error, saved_rows

pytestmark = pytest.mark.slow
IDS = torch.arange(30)[None]


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))


def save_adapter(folder, base, **settings):
    settings = {
        "r": 2,
        "lora_alpha": 3,
        "target_modules": ["q_proj", "v_proj"],
        "init_lora_weights": False,
    } | settings
    get_peft_model(load(base), LoraConfig(**settings)).save_pretrained(folder)
    return folder


@torch.no_grad()
def assert_same_model(adapter, model, base):
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    expected = load(model)(IDS).logits
    assert (load(base)(IDS).logits - expected).abs().max() > 1e-2
    torch.testing.assert_close(
        PeftModel.from_pretrained(load(base), adapter)(IDS).logits, expected, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("name", families.cases(["qwen3", "gemma3", "qwen3_5", "qwen3_moe", "gpt2"], "qwen3"))
def test_peft_loads_a_run_s_adapter_and_so_do_we(train, tmp_path, name):
    base = families.save_family(tmp_path / "base", name)
    run = train(f"model.path={base}", "learner.lora_rank=4", "learner.lora_alpha=8", "run.steps=2")
    assert_same_model(run.adapter, run.model, base)
    assert_same_model(run.adapter, whole_model(run.adapter, "fp32").folder, base)
    assert main(["export", str(run.checkpoints / "step-000002"), str(tmp_path / "out")]) == 0
    assert_same_model(run.adapter, tmp_path / "out", base)


@pytest.mark.parametrize(
    "settings", [{}, {"use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"q_proj": 1}}]
)
def test_training_goes_on_from_an_adapter_and_gives_one_for_its_base(train, workshop, tmp_path, settings):
    base = workshop / "model"
    given = save_adapter(tmp_path / "given", base, **settings)
    words = f"model.path={given}", "learner.lora_rank=4"
    train(*words)
    run = train(*words, "run.steps=2")
    assert sampling_error(PeftModel.from_pretrained(load(base), given), saved_rows(run, 1), 0.9).max() < 1e-3
    assert_same_model(run.adapter, run.model, base)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "norm.weight"),
        ({"init_lora_weights": "pissa"}, "pissa"),
    ],
)
def test_an_adapter_that_is_more_than_lora_is_refused(workshop, tmp_path, settings, cause):
    with pytest.raises(UserError, match=f"not plain LoRA, as it has .*{cause}"):
        whole_model(save_adapter(tmp_path / "given", workshop / "model", **settings), "fp32")


@pytest.mark.parametrize("with_tokenizer", [True, False])
def test_an_adapter_s_own_chat_template_is_used_and_handed_on(workshop, tmp_path, with_tokenizer):
    given, template = save_adapter(tmp_path / "given", workshop / "model"), "Q: {{ messages[0].content }} A:"
    if with_tokenizer:
        locate_tokenizer(str(workshop / "model")).save_pretrained(given)
    (given / "chat_template.jinja").write_text(template)
    first = whole_model(given, "fp32")
    rows, columns = load(workshop / "model").model.layers[0].self_attn.q_proj.weight.shape
    update = Update(torch.ones(rows, 2), torch.ones(2, columns), 1.0)
    write_adapter(tmp_path / "trained", {"model.layers.0.self_attn.q_proj": update}, first, str(given))
    for folder in (given, tmp_path / "trained"):
        assert whole_model(folder, "fp32").tokenizer.chat_template == template
        assert locate_tokenizer(str(folder)).chat_template == template
    assert (
        whole_model(given, "fp32", with_template=False).tokenizer.chat_template == template
    ) == with_tokenizer


def test_an_adapter_whose_base_has_changed_or_gone_is_refused(train, tmp_path, capsys):
    given = save_adapter(tmp_path / "given", families.save_family(tmp_path / "base", "qwen3"))
    families.save_family(tmp_path / "base", "qwen3", hidden_size=64)
    train(f"model.path={given}", status=2)
    assert "to merge the adapter into" in capsys.readouterr().err
    (tmp_path / "base").rename(tmp_path / "moved")
    train(f"model.path={given}", status=2)
    assert "that is the adapter's base model" in capsys.readouterr().err
