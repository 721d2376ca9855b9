"""A model's sizes, for estimates of arithmetic and memory. They are counted from its modules."""

import math
from dataclasses import dataclass
from typing import Any

from pepo_rl.model.loading import once_per_config, skeleton
from pepo_rl.model.lora import adaptable

_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_RECURRENT = ("linear_attention", "mamba", "conv", "recurrent")
_EXPERTS_USED = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_STATES = (  # the sides of a recurrent layer's state
    ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    ("mamba_n_heads", "mamba_d_head", "mamba_d_state"),
    ("mamba_num_heads", "mamba_head_dim", "ssm_state_size"),
    ("intermediate_size", "state_size"),
    ("hidden_size", "conv_L_cache"),
)


@dataclass(frozen=True)
class Shape:
    parameters: int
    active: int  # those that one token meets: fewer in a mixture of experts
    largest: int  # in one tensor
    experts_used: int  # by a token in one layer; 0 in a dense model
    products: int  # multiplications for one token, outside attention and the head
    adapter_sides: int  # LoRA's parameters at rank 1
    layers: int
    hidden: int
    vocabulary: int
    query_width: int
    key_width: int
    normed_heads: bool
    cached: int  # numbers that an attention layer keeps for a token
    windows: tuple[int | None, ...]  # per attention layer, the keys that a query sees; None is all
    state: int  # numbers that the recurrent layers keep for a sequence

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def inner(self) -> int:
        """The width of a Llama-like feed-forward block with as much arithmetic."""
        attention = 2 * self.hidden * (self.query_width + self.key_width)
        return max(0, self.products // self.layers - attention) // (3 * self.hidden)


@once_per_config
def shape_of(config: Any) -> Shape:
    model, text = skeleton(config), config.get_text_config()

    def setting(*names: str) -> int:
        """The first that the config has; its largest value, where it has one for each layer."""
        value = next(filter(None, (vars(text).get(text.attribute_map.get(name, name)) for name in names)), 0)
        return max(value) if isinstance(value, list) else value

    vocabulary, hidden = model.get_output_embeddings().weight.shape
    tables = {id(module.weight) for module in model.modules() if hasattr(module, "num_embeddings")}
    tables.add(id(model.get_output_embeddings().weight))
    active = products = 0
    for name, weight in model.named_parameters():
        size = weight.numel()
        if ".experts." in name and weight.ndim > 1:
            size = size // len(weight) * (setting(*_EXPERTS_USED) or len(weight))
        active += size
        products += size * (weight.ndim > 1 and id(weight) not in tables)

    layers, heads = getattr(text, "num_hidden_layers", 1), setting("num_attention_heads")
    head_size = setting("head_dim") or hidden // max(heads, 1)
    key_width = (setting("num_key_value_heads") or heads) * head_size
    latent = setting("kv_lora_rank")
    usual = "sliding_attention" if setting("sliding_window") else "full_attention" if heads else "recurrent"
    kinds = getattr(text, "layer_types", None) or [usual] * layers
    state = next(filter(None, (math.prod(map(setting, sides)) for sides in _STATES)), 0)
    return Shape(
        parameters=model.num_parameters(),
        active=active,
        largest=max(weight.numel() for weight in model.parameters()),
        experts_used=setting(*_EXPERTS_USED) if any(".experts" in name for name in model.state_dict()) else 0,
        products=products,
        adapter_sides=sum(sum(layer.weight.shape) for layer in adaptable(model).values()),
        layers=layers,
        hidden=hidden,
        vocabulary=vocabulary,
        query_width=heads * head_size,
        key_width=key_width,
        normed_heads=any(name.endswith(".q_norm") for name, _ in model.named_modules()),
        cached=latent + setting("qk_rope_head_dim") if latent else 2 * key_width,
        windows=tuple(setting(_WINDOWS.get(kind, "")) or None for kind in kinds if kind not in _RECURRENT),
        state=state * sum(kind in (*_RECURRENT, "hybrid") for kind in kinds),
    )


def context_length(config: Any) -> int | None:
    """The most tokens of a sequence.

    LongRoPE turns all of a sequence's positions differently once it passes the original length. A learner,
    which sees a response whole, would then disagree with the engine that sampled its start.
    """
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    for kind in (rope, *rope.values()):
        if isinstance(kind, dict) and kind.get("rope_type") == "longrope":
            return kind["original_max_position_embeddings"]
    length = getattr(text, "max_position_embeddings", None)
    return length if length and length > 0 else None
