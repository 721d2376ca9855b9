"""Finds a model's files once, on the driver, so that no worker contacts the hub."""

import copy
import hashlib
import json
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pepo_rl.errors import UserError
from pepo_rl.records import Ids
from pepo_rl.settings_diff import digest

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
# Not every small file: scores and notes are often saved beside a model.
_DEFINING = """*.safetensors *.safetensors.index.json config.json generation_config.json tokenizer* vocab.*
    merges.txt special_tokens_map.json added_tokens.json chat_template.* *.model *.tiktoken"""
_SHAPING = """model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads head_dim attention_bias mlp_bias tie_word_embeddings""".split()  # noqa: SIM905


def locate_model(path: str, *, weights: bool = True) -> Path:
    """The folder of a hub id, or the folder itself."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path) or Path(path.partition("/")[0]).exists():
            raise UserError(f"model.path: there is no folder {path}")
        folder = _download(path, _SMALL_FILES + ["*.safetensors"] * weights)
    if not (folder / "config.json").is_file():
        hint = f"; the run's model is {folder / 'model'}" if (folder / "model").is_dir() else ""
        if not hint and any((folder / name).is_file() for name in ("run.json", "checkpoint.json")):
            hint = "; `pepo export` makes a model of a run or a checkpoint"
        raise UserError(f"model.path: {path} has no config.json{hint}")
    if weights and not any(folder.glob("*.safetensors")):
        raise UserError(f"model.path: {path} has no weights in the safetensors format")
    return folder.resolve()


def _download(name: str, patterns: list[str]) -> Path:
    from pepo_rl.data.hub import download_model

    try:
        return download_model(name, patterns)
    except UserError as error:
        raise UserError(f"model.path: {name} is not a folder, and {error}") from None


@dataclass(frozen=True)
class ModelFiles:
    folder: Path

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        return self._load(AutoConfig, "config")

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return self._load(AutoTokenizer, "tokenizer")

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """Every end-of-sequence id that the model declares anywhere."""
        declared = [self.config.eos_token_id, self.tokenizer.eos_token_id]
        if (defaults := self.folder / "generation_config.json").is_file():
            try:
                declared.append(json.loads(defaults.read_bytes()).get("eos_token_id"))
            except ValueError as error:
                raise UserError(f"model.path: {defaults} is not JSON: {error}") from error
        return tuple(sorted({int(i) for ids in declared if ids is not None for i in np.atleast_1d(ids)}))

    @cached_property
    def fingerprint(self) -> str:
        whole = hashlib.sha256()
        files = {
            path for pattern in _DEFINING.split() for path in self.folder.glob(pattern) if path.is_file()
        }
        for path in sorted(files):
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return whole.hexdigest()[:16]

    @cached_property
    def architecture(self) -> str:
        """A digest of what another model must share with this one for a checkpoint to fit both."""
        sizes = [getattr(self.config, name, None) for name in _SHAPING]
        return digest([sizes, self.tokenizer.get_vocab()])

    def describe(self, folder: Path, dtype: str) -> None:
        """Writes all of a model's folder but its weights, which are in `dtype`: bf16 or fp32."""
        from pepo_rl.model.dtypes import DTYPES  # loads torch

        config = copy.deepcopy(self.config)
        config.dtype = DTYPES[dtype]
        config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if (defaults := self.folder / "generation_config.json").is_file():
            shutil.copyfile(defaults, folder / defaults.name)

    def decode(self, ids: Ids) -> str:
        return self.tokenizer.decode(
            ids[~np.isin(ids, self._silent_ids)].tolist(), clean_up_tokenization_spaces=False
        )

    @cached_property
    def _silent_ids(self) -> list[int]:
        """Special tokens, but for reasoning tags, which the verifier must see."""
        added = self.tokenizer.added_tokens_decoder
        return [i for i, token in added.items() if token.special and "think" not in token.content.lower()]

    def _load(self, auto_class: Any, what: str) -> Any:
        try:
            return auto_class.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # transformers and tokenizers raise every kind, a bare Exception included
            cause = str(error).strip().splitlines()[0]
            raise UserError(f"model.path: the {what} in {self.folder} cannot be loaded: {cause}") from error
