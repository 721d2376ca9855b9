"""A model's weights as its own files hold them, which is how vLLM and other programs expect them.

In memory transformers renames some weights and stacks a layer's experts, and we leave out a vision tower.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.pytorch_utils import Conv1D

from pepo_rl.errors import UserError
from pepo_rl.model.loading import has_tower, skeleton

Weight = tuple[str, Tensor]


class WeightFiles(Mapping[str, Tensor]):
    """Tensors by name, read one at a time."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._homes: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (the file is not iterable)
                        self._homes[name], self.shapes[name] = path, tuple(file.get_slice(name).get_shape())
            except (OSError, SafetensorError) as error:
                raise UserError(f"{path} is damaged or missing: {error}") from error

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._homes[name], "pt") as file:  # opened anew, so that its pages are let go
            return file.get_tensor(name).clone()

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)


def is_saved_as_trained(config: Any) -> bool:
    """Whether the trained weights, under their names in memory, are a whole checkpoint."""
    model = skeleton(config)
    buffers = model.state_dict().keys() - dict(model.named_parameters(remove_duplicate=False))
    return not (has_tower(config) or buffers or get_model_conversion_mapping(model, add_legacy=False))


class SavedWeights:
    def __init__(self, config: Any, files: WeightFiles) -> None:
        self._model, self.files = skeleton(config), files
        state = self._model.state_dict(keep_vars=True)
        steps = get_model_conversion_mapping(self._model)
        renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        converters = [step for step in steps if isinstance(step, WeightConverter)]
        fused = {old for step in converters if len(step.target_patterns) > 1 for old in step.source_patterns}
        self._sources: dict[str, list[str]] = defaultdict(list)  # by the name in memory
        self._converted: set[str] = set()
        for saved in sorted(files, key=dot_natural_key):
            name, pattern = rename_source_key(
                saved, renamings, converters, self._model.base_model_prefix, state
            )
            if name not in state and saved in state:
                name, pattern = saved, None
            if pattern in fused and name in state:
                raise UserError(f"model.path cannot be trained, as its {saved} is several weights in one")
            self._sources[name].append(saved)
            self._converted |= {name} if pattern else set()
        self._transposed = {name for name, layer in self._model.named_modules() if isinstance(layer, Conv1D)}
        self._parameters = dict(self._model.named_parameters())
        # A tied weight is trained under its first name, and may be saved under either or both.
        first = {id(parameter): name for name, parameter in self._parameters.items()}
        self._tied = {name: first[id(p)] for name, p in state.items() if first.get(id(p), name) != name}
        self._buffers = sorted(state.keys() - self._parameters.keys() - self._tied.keys())
        for alias, name in self._tied.items():
            self._sources[name] = self._sources[name] or self._sources[alias]

    def saved_name(self, name: str) -> str | None:
        """Of a weight that is only renamed, and not tied."""
        plain = name in self._parameters and name not in self._converted and name not in self._tied.values()
        return self._sources[name][0] if plain else None

    def is_transposed(self, layer: str) -> bool:
        """GPT-2's linear layers are [in, out]."""
        return layer in self._transposed

    def check(self, folder: Path) -> None:
        """By names and shapes alone. transformers would fill a missing one at random, and only warn."""
        if missing := [name for name in self._parameters if not self._sources[name]]:
            others = "".join(f"; it has names such as {name}" for name in sorted(self._untrained())[:1])
            raise UserError(
                f"the model in {folder} lacks {len(missing)} of its weights, such as {missing[0]}{others}"
            )
        for name, parameter in self._parameters.items():
            if (parts := len(self._parts(name, parameter))) != len(self._sources[name]):
                raise UserError(
                    f"the model in {folder} has {len(self._sources[name])} of the {parts} parts of {name}"
                )
        for name, expected in self.renamed(self._parameters.items()):
            if (found := self.files.shapes[name]) != expected.shape:
                raise UserError(
                    f"the model in {folder} has {name} of {found}, "
                    f"but its config says {tuple(expected.shape)}"
                )

    def renamed(self, weights: Iterable[Weight]) -> Iterator[Weight]:
        for name, tensor in weights:
            yield from zip(self._sources[name], self._parts(name, tensor), strict=True)

    def for_engine(self, weights: Iterable[Weight]) -> Iterator[Weight]:
        """The trained weights, plus untrained ones that an engine loads too, such as a router's bias."""
        for name, tensor in weights:
            yield from self.renamed([(name, tensor)])
            # vLLM can hold a tied head as a separate copy, which goes stale unless it is loaded by name.
            for alias in (alias for alias, first in self._tied.items() if first == name):
                yield from revert_weight_conversion(self._model, {alias: tensor}).items()
        yield from ((saved, self.files[saved]) for name in self._buffers for saved in self._sources[name])

    def whole(self, weights: Iterable[Weight]) -> Iterator[Weight]:
        """The trained weights, and then all else in the files as it is."""
        yield from self.renamed(weights)
        yield from ((name, self.files[name]) for name in self._untrained())

    def _untrained(self) -> list[str]:
        trained = {saved for name in (*self._parameters, *self._tied) for saved in self._sources[name]}
        return [name for name in self.files if name not in trained]

    @torch.no_grad()
    def _parts(self, name: str, tensor: Tensor) -> list[Tensor]:
        if name not in self._converted:
            return [tensor]
        parts = revert_weight_conversion(self._model, {name: tensor})
        return [parts[part] for part in sorted(parts, key=dot_natural_key)]
