"""Builds transformers' model for a config, less any part that does not read text."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from pepo_rl.errors import UserError

Result = TypeVar("Result")


def once_per_config(function: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """functools.cache, for an argument that cannot be hashed."""
    results: dict[str, Result] = {}

    @wraps(function)
    def cached(config: Any) -> Result:
        if (key := config.to_json_string(use_diff=False)) not in results:
            results[key] = function(config)
        return results[key]

    return cached


def has_tower(config: Any) -> bool:
    """Whether the checkpoint holds more than a language model, such as a vision encoder."""
    return config.get_text_config() is not config


def body_of(model: Any) -> Any:
    """The part that turns token ids into final hidden states."""
    body = model.get_decoder()
    if body is model.get_output_embeddings():  # ModernBERT calls its head `decoder`
        return model.base_model
    return getattr(body, "model", body) if hasattr(body, "lm_head") else body


def load_model(path: str, dtype: torch.dtype, attention: str) -> Any:
    """On the CPU, with dropout off."""
    model, report = _auto_class(AutoConfig.from_pretrained(path)).from_pretrained(
        path, dtype=dtype, attn_implementation=attention, output_loading_info=True
    )
    _remove_towers(model)
    # transformers fills them at random, and only warns.
    if missing := sorted(model.state_dict().keys() & report["missing_keys"]):
        raise UserError(f"model.path lacks {len(missing)} of the model's weights, such as {missing[0]}")
    for parameter in model.parameters():  # some families keep a few in fp32, which ZeRO cannot
        parameter.data = parameter.data.to(dtype)
    return model


def skeleton(config: Any, attention: str = "eager") -> Any:
    """The model's modules and shapes, with no memory behind them."""
    auto_class = _auto_class(config)
    try:
        with torch.device("meta"):
            model = auto_class.from_config(
                copy.deepcopy(config), dtype=torch.float32, attn_implementation=attention
            )
    except Exception as error:  # each family checks its config in its own way
        raise UserError(f"model.path: transformers cannot build its model: {error!r:.200}") from error
    _remove_towers(model)
    return model.eval()


def _auto_class(config: Any) -> Any:
    if has_tower(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto_class: Any = AutoModelForImageTextToText
    else:
        auto_class = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else None
    if auto_class is None or config.is_encoder_decoder:
        raise UserError(
            f"model.path holds a {config.model_type!r} model, which is no decoder-only language model"
        )
    return auto_class


def _remove_towers(model: Any) -> None:
    """What remains keeps the names that it has in the whole model."""
    kept = body_of(model), model.get_output_embeddings()

    def prune(module: nn.Module) -> None:
        for name, child in list(module.named_children()):
            if not any(part in kept for part in child.modules()):
                setattr(module, name, None)
            elif child not in kept:
                prune(child)

    if has_tower(model.config) and model not in kept:
        prune(model)
