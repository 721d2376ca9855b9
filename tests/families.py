"""Tiny random models of the tested families, each with the features that set it apart."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.tiny import tiny_model, tiny_tokenizer

_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}  # some derive the head size
_GEMMA = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_GRANITE = {"logits_scaling": 4.0, "attention_multiplier": 0.05, "embedding_multiplier": 3.0}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_DENSE_GRANITE = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 128}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}

SHARED = {
    "gemma3_text": _GEMMA | {"final_logit_softcapping": 3.0},
    "gemma3": _GEMMA,
    "olmo2": _HEADS | {"tied": False},
    "smollm3": _HEADS | {"no_rope_layers": [1, 0]},
    "phi3": _HEADS | {"sliding_window": 8, "resid_pdrop": 0.3, "original_max_position_embeddings": 1024},
    "granitemoehybrid": _HEADS
    | _GRANITE
    | _DENSE_GRANITE
    | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "qwen3_moe": _EXPERTS | {"tied": False},
    "phi": _HEADS | {"tied": False},  # its head has a bias
    "gpt2": _HEADS,  # its linear layers are transposed
}
ALONE = {
    "qwen3_5_text": _LINEAR,
    "qwen3_5": _LINEAR,
    "granitemoehybrid+mamba": _HEADS
    | _GRANITE
    | _DENSE_GRANITE
    | _MAMBA
    | {"layer_types": ["mamba", "attention"]},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
}
FAMILIES = SHARED | ALONE

_SMALL = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}
_TOWERS = {
    "gemma3": {
        "vision_config": _SMALL | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16},
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {"vision_config": _SMALL | {"depth": 1, "num_heads": 2, "out_hidden_size": 128}},
}


def cases(names, *always):
    """`make test` runs those named last, and `make test-families` the others."""
    return [name if name in always else pytest.param(name, marks=pytest.mark.families) for name in names]


def family_model(name, **overrides):
    """With transformers' plainest attention, which leaves out no option."""
    settings = copy.deepcopy(FAMILIES.get(name, {})) | overrides
    if name not in _TOWERS:
        model = tiny_model(name.partition("+")[0], **settings)
    else:
        text = tiny_model(f"{name}_text", **settings).config.to_dict()
        config = AutoConfig.for_model(
            name, text_config=text, tie_word_embeddings=True, **copy.deepcopy(_TOWERS[name])
        )
        model = AutoModelForImageTextToText.from_config(config).eval()
    model.set_attn_implementation("eager")
    with torch.no_grad():
        for parameter in model.parameters():  # biases start at 0 and norms at 1, which would hide mistakes
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def save_family(folder, name, **overrides):
    family_model(name, **overrides).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)
