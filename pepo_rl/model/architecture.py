"""Which models the packed decoder serves, judged from the transformers config alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pepo_rl.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# All share Llama's block. A short probe cannot vouch for others: some differ only far into a sequence.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# The rest choose frequencies by the longest sequence in the batch, so packing would change the result.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def check_architecture(config: PreTrainedConfig) -> None:
    if config.model_type not in MODEL_TYPES:
        raise UserError(
            f"model.path holds a {config.model_type!r} model; "
            f"the architectures that can be trained are {', '.join(MODEL_TYPES)}"
        )
    if (rope := config.rope_parameters["rope_type"]) not in ROPE_TYPES:
        raise UserError(
            f"model.path uses {rope!r} rotary scaling; "
            f"the kinds that can be trained are {', '.join(ROPE_TYPES)}"
        )
    if getattr(config, "quantization_config", None):
        raise UserError("model.path holds a quantized model; train from its unquantized weights")


def attention_windows(config: PreTrainedConfig) -> list[int | None]:
    """Per layer, how many keys a query sees, itself included. None means all."""
    if config.model_type in ("qwen2", "qwen3"):
        return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]
    return [config.sliding_window if config.model_type == "mistral" else None] * config.num_hidden_layers


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
