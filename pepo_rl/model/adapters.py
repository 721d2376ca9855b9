"""LoRA adapters as folders in peft's format: merged into their base model, and written from a run."""

import json
import math
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import cached_assets_path
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from pepo_rl.config.diff import digest
from pepo_rl.errors import UserError
from pepo_rl.model import lora
from pepo_rl.model.dtypes import DTYPES
from pepo_rl.model.files import (
    ADAPTER_CONFIG,
    ModelFiles,
    adapter_settings,
    adapter_tokenizer,
    base_model,
    is_adapter,
)
from pepo_rl.model.saved_weights import Weight, WeightFiles
from pepo_rl.model.write_weights import write_weights

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR = re.compile(rf"{re.escape(_PREFIX)}(.+)\.lora_([AB])\.weight")
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "target_parameters")
_MERGED = "merged_adapter"  # in a merged model's folder, the adapter that it was made with


class Update(NamedTuple):
    """A layer's weight gains scale · B · A."""

    b: Tensor
    a: Tensor
    scale: float


def trained_updates(tensors: Mapping[str, Tensor], alpha: float | None) -> dict[str, Update]:
    """By layer, from a learner's adapters."""
    return {
        name.removesuffix(".weight"): Update(tensors[b], tensors[a], lora.scale(alpha, len(tensors[a])))
        for name, (b, a) in lora.adapters(tensors).items()
    }


def merged_weights(model: ModelFiles, updates: Mapping[str, Update], dtype: str) -> Iterator[Weight]:
    """All in the model's files, in `dtype`."""
    files, by_name = model.saved.files, {}
    for layer, update in updates.items():
        name, sides = model.saved.saved_name(f"{layer}.weight"), (len(update.b), update.a.shape[1])
        transposed = model.saved.is_transposed(layer)
        if name is None or files.shapes[name] != (sides[::-1] if transposed else sides):
            raise UserError(f"{model.folder} has no {layer}.weight of {sides} to merge the adapter into")
        by_name[name] = Update(update.a.T, update.b.T, update.scale) if transposed else update
    for name, tensor in files.items():
        tensor = tensor.to(DTYPES[dtype]) if tensor.is_floating_point() else tensor
        yield name, lora.merged(tensor, *by_name[name]) if name in by_name else tensor


def whole_model(folder: Path, dtype: str, *, with_template: bool = True) -> ModelFiles:
    """For an adapter's folder, its base model with it merged in, which is kept in Hugging Face's cache.

    `with_template` takes a chat template that the adapter has without a tokenizer.
    """
    if not is_adapter(folder):
        return ModelFiles(folder)
    base, updates = ModelFiles(base_model(folder)), _read(folder)
    base.check_weights()
    own = ModelFiles(folder)
    template = [own.lone_template] if own.lone_template and with_template else []
    key = digest([base.fingerprint, own.fingerprint, adapter_settings(folder), dtype, *template])
    try:
        merged = cached_assets_path("pepo-rl", "adapters", "merged") / key
        if not merged.is_dir():
            with tempfile.TemporaryDirectory(dir=merged.parent) as scratch:
                (draft := Path(scratch, "model")).mkdir()
                write_weights(merged_weights(base, updates, dtype), draft)
                base.describe(draft, dtype)
                if template:
                    adapter_tokenizer(folder, base).save_pretrained(draft)
                elif own.has_tokenizer:
                    own.tokenizer.save_pretrained(draft)
                _write(draft / _MERGED, updates, adapter_settings(folder)["base_model_name_or_path"], base)
                with suppress(OSError):  # another job was first
                    draft.rename(merged)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"model.path: the adapter could not be merged into its base model ({error}); "
            "set HF_ASSETS_CACHE to a folder with room for that model"
        ) from error
    return ModelFiles(merged)


def write_adapter(folder: Path, updates: Mapping[str, Update], model: ModelFiles, name: str) -> None:
    """`model` is the one that was trained, and `name` its hub id or path.

    Where it was made with an adapter, the two are joined, so that the result fits that one's base model.
    """
    if (first := model.folder / _MERGED).is_dir():
        name, earlier = adapter_settings(first)["base_model_name_or_path"], _read(first)
        updates = {
            layer: _joined([each[layer] for each in (earlier, updates) if layer in each])
            for layer in {**earlier, **updates}
        }
    _write(folder, updates, name, model)
    model.tokenizer.save_pretrained(folder)  # its chat template may not be the base model's


def _joined(updates: list[Update]) -> Update:
    b = torch.cat([update.b.float() * update.scale for update in updates], 1)
    return Update(b, torch.cat([update.a.float() for update in updates]), 1.0)


def _write(folder: Path, updates: Mapping[str, Update], base: str, model: ModelFiles) -> None:
    """Writes every layer with the same rank and scale, as vLLM cannot load a mix."""
    rank, scale = max((len(update.a), update.scale) for update in updates.values())
    tensors: dict[str, Tensor] = {}
    for layer, (b, a, own_scale) in updates.items():
        b = torch.nn.functional.pad(b.float() * (own_scale / scale), (0, rank - len(a)))
        a = torch.nn.functional.pad(a.float(), (0, 0, 0, rank - len(a)))
        tensors |= {f"{_PREFIX}{layer}.lora_A.weight": a, f"{_PREFIX}{layer}.lora_B.weight": b}
    local = Path(base).expanduser()
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(local.resolve()) if local.is_dir() else base,
        "r": rank,
        "lora_alpha": scale * rank,
        "target_modules": lora.pattern(updates),
        "fan_in_fan_out": any(map(model.saved.is_transposed, updates)),
    }
    folder.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / _WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")


def _read(folder: Path) -> dict[str, Update]:
    settings, tensors = adapter_settings(folder), WeightFiles([folder / _WEIGHTS])
    # PiSSA and its like also change the base model's weights.
    start = settings.get("init_lora_weights", True)
    others = [settings.get("peft_type")] if settings.get("peft_type") != "LORA" else []
    others += (
        [] if start in (True, False, "gaussian", "eva", "orthogonal") else [f"init_lora_weights={start}"]
    )
    others += [name for name in _VARIANTS if settings.get(name)]
    others += [name for name in tensors if not _FACTOR.fullmatch(name)]
    if others:
        raise UserError(
            f"model.path: the adapter in {folder} is not plain LoRA, as it has {others[0]}; "
            "merge it with peft's merge_and_unload, and give that model"
        )
    updates = {}
    for layer in dict.fromkeys(_FACTOR.sub(r"\1", name) for name in tensors):
        b, a = (tensors.get(f"{_PREFIX}{layer}.lora_{factor}.weight") for factor in "BA")
        if b is None or a is None or b.shape[1:] != a.shape[:1] or "lora_alpha" not in settings:
            raise UserError(
                f"model.path: the adapter in {folder} is damaged: {layer} lacks a factor or its scale"
            )
        patterns = (settings.get("alpha_pattern") or {}).items()
        alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        divisor = math.sqrt(len(a)) if settings.get("use_rslora") else len(a)
        updates[layer] = Update(b, a, next(alphas, settings["lora_alpha"]) / divisor)
    if not updates:
        raise UserError(f"model.path: the adapter in {folder} has no weights")
    return updates
