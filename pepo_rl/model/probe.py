"""Finds how a model can be trained exactly, by trying each way on a narrow random twin of it.

The twin has the model's layers and settings, in fp32, so the check is quick and strict at any size.
"""

import copy
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from pepo_rl.errors import UserError
from pepo_rl.model.backbone import Backbone, indices, read, read_on
from pepo_rl.model.head import Head, Projection
from pepo_rl.model.loading import body_of, once_per_config, skeleton
from pepo_rl.model.mkl import choose_mkl_kernels
from pepo_rl.model.packing import pack
from pepo_rl.records import Family, PackedRow

_TOLERANCE = 1e-3  # in nats, or as a share of what another context does to a hidden state
_LARGEST_TWIN = 10**9  # parameters
_CPU = torch.device("cpu")
_IDS = np.arange(8, 56, dtype=np.int32)
_FAMILIES = [Family(_IDS[:9], (_IDS[9:23], _IDS[23:28])), Family(_IDS[28:31], (_IDS[31:],))]
# Ceilings for the twin's settings. The first two bring within a few tokens' reach what would otherwise show
# only far into a sequence, or on large scores. The others only save time.
_CEILINGS = {
    r"\w*window(_size)?|\w*chunk_size|floor_scale": 4,
    r"\w*soft_?cap\w*": 2.0,
    r"vocab_size\w*|\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|n_inner|\w*lora_rank": 64,
    r"n_group|topk_group": 1,
}
# Two experts, both chosen: in a deep twin, rounding would tip some near tie between more.
_EXPERT_COUNTS = (
    r"(moe_)?num_(local_)?experts|n_routed_experts|num_experts_per_tok(en)?|top_k_experts|moe_(top_?)?k"
)


@dataclass(frozen=True)
class Support:
    shares_prompts: bool
    attention: str = "eager"  # transformers' own, for one sequence at a time
    caches: bool = True  # transformers' cache gives what a whole pass gives

    def describe(self) -> str:
        if self.shares_prompts:
            return "responses are packed, and share their prompt"
        return (
            "one sequence at a time, which is slower: it has layers that carry state, or attention that "
            "the packed kernels lack"
        )


@once_per_config
def probe(config: Any) -> Support:
    """Refuses, with the reason, a model that no way serves exactly."""
    if getattr(config, "quantization_config", None):
        raise UserError("model.path holds a quantized model; train from its unquantized weights")
    choose_mkl_kernels()
    with _quietly(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        skeleton(config)  # which refuses what transformers cannot build
        twin_config, twin, hidden, logits = _running_twin(config)
        ids, body = indices(_IDS, _CPU), body_of(twin)
        # The yardstick. By any fixed one, a twin that hardly heeds its context would pass every check.
        effect = float((read(body, torch.cat([ids[:20].flip(0), ids[20:]])) - hidden)[20:].abs().max())
        if not effect > 0:
            raise _refusal(config, "a small copy of it, made to check it, ignores its context")
        if not _agrees(lambda: _logprobs(twin, ids), logits.log_softmax(1)[range(len(ids)), ids], 1.0):
            raise _refusal(config, "its head is more than one linear layer with a known scale and soft cap")
        if not (_is_causal(body, ids, effect) and _is_causal(body, ids[0] + ids % 7, effect)):
            raise _refusal(config, "its tokens depend on later ones")

        [[row]] = pack(_FAMILIES, max_tokens=len(_IDS), ranks=1)
        expected = Backbone(twin, shares_prompts=False)(row, row.predictors, _CPU)
        cache: dict[str, Any] = {}
        steps = (read_on(body, piece, cache) for piece in ids[:12].split([8, 1, 1, 1, 1]))
        caches = _agrees(lambda: torch.cat(list(steps)), hidden[:12], effect)
        if _agrees(lambda: _packed(twin, row), expected, effect):
            return Support(shares_prompts=True)
        # transformers' fast attention silently leaves out some options, such as a soft cap.
        fast = _agrees(lambda: read(body_of(_random(twin_config, "sdpa")), ids), hidden, effect)
        return Support(False, "sdpa" if fast else "eager", caches)


def _running_twin(config: Any) -> tuple[Any, Any, Tensor, Tensor]:
    """The narrowest twin that runs, as (config, model, hidden states, logits). Families limit sizes."""
    ids = indices(_IDS, _CPU)
    for narrow in (_two_heads, _fewest_heads, _fewest_layers):
        try:
            twin_config = copy.deepcopy(config)
            _shrink(twin_config)
            narrow(twin_config.get_text_config())
            twin = _random(twin_config, "eager")
            logits = twin(input_ids=ids[None], use_cache=False).logits[0]
            if not logits.isfinite().all():
                raise ArithmeticError("its logits are not finite")
            return twin_config, twin, read(body_of(twin), ids), logits
        except Exception as error:
            cause = error
    raise _refusal(config, f"a small copy of it, made to check it, does not run on text: {cause!r:.200}")


def _shrink(config: Any) -> None:
    text = config.get_text_config()
    config.tie_word_embeddings = text.tie_word_embeddings = False  # so that each can have its own scale
    for name, value in list(vars(text).items()):
        for pattern, ceiling in _CEILINGS.items():
            if re.fullmatch(pattern, name) and type(value) in (int, float):
                setattr(text, name, type(value)(min(value, ceiling)))
        if re.fullmatch(_EXPERT_COUNTS, name) and type(value) is int and value > 0:
            setattr(text, name, 2)
    if getattr(text, "pad_token_id", None):
        text.pad_token_id = 1


def _head_counts(text: Any) -> dict[str, int]:
    counts = vars(text).items()
    return {name: n for name, n in counts if re.search("heads$|^n_head$", name) and type(n) is int}


def _two_heads(text: Any) -> None:
    heads = text.num_attention_heads
    text.hidden_size = 2 * (getattr(text, "head_dim", None) or text.hidden_size // heads)
    for name, count in _head_counts(text).items():
        setattr(text, name, 2 if count >= heads else 1)


def _fewest_heads(text: Any) -> None:
    factor = math.gcd(text.hidden_size, *_head_counts(text).values())
    for name, count in {"hidden_size": text.hidden_size, **_head_counts(text)}.items():
        setattr(text, name, count // factor)


def _fewest_layers(text: Any) -> None:
    layers, kinds = text.num_hidden_layers, list(getattr(text, "layer_types", None) or [])
    kept = min(layers, max([4, *(kinds.index(kind) + 1 for kind in kinds)]))
    for name, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == layers:
            setattr(text, name, value[:kept])
    text.num_hidden_layers = kept


def _random(config: Any, attention: str) -> Any:
    """Every weight is drawn, as one that starts at 0 or 1 would hide a mistake."""
    model = skeleton(config, attention)
    if (size := model.num_parameters()) > _LARGEST_TWIN:
        raise MemoryError(f"it still has {size:,} parameters")
    torch.default_generator.manual_seed(0)
    for buffer in model.to_empty(device=_CPU).buffers():
        buffer.zero_()
    model.initialize_weights()  # for the buffers that follow from the config
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            parameter.normal_(mean=float(name.endswith("weight")), std=0.1)
    if (head := model.get_output_embeddings()) is not None:
        head.weight.mul_(4 / Projection.of(model.config).scale)
    return model


def _packed(twin: Any, row: PackedRow) -> Tensor:
    """Raises if anything at all passes from one response to another, however little. It spoils the twin."""
    backbone, first = Backbone(twin, shares_prompts=True), _FAMILIES[0].responses[0]
    hidden = backbone(row, row.predictors, _CPU)
    twin.get_input_embeddings().weight[first[-2]] = torch.nan
    if backbone(row, row.predictors[len(first) :], _CPU).isnan().any():
        raise ArithmeticError("a response reaches its neighbours")
    return hidden


def _is_causal(body: Any, ids: Tensor, effect: float) -> bool:
    """Try it on repeated tokens too: attention that keeps its top keys may break ties by the length."""
    whole = read(body, ids)
    return all(_agrees(partial(read, body, ids[:end]), whole[:end], effect) for end in (5, 20, 33))


def _logprobs(twin: Any, ids: Tensor) -> Tensor:
    return Head.of(twin)(read(body_of(twin), ids), ids, 1.0)[0]


def _agrees(compute: Callable[[], Tensor], expected: Tensor, scale: float) -> bool:
    try:
        error = float((compute() - expected).abs().max())
    except Exception:  # a family that cannot be called so may raise anything
        return False
    return error < _TOLERANCE * scale


def _refusal(config: Any, cause: str) -> UserError:
    return UserError(f"model.path holds a {config.model_type!r} model that cannot be trained: {cause}")


@contextmanager
def _quietly() -> Iterator[None]:
    """What transformers says of the twin does not hold for the model."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(level)
