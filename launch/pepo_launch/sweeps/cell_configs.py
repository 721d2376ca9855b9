"""The settings of many cells. Hydra takes a tenth of a second, so cells that differ in numbers share it."""

import copy
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from omegaconf import OmegaConf

from pepo_launch.settings.compose import composed, hydra_overrides, unchecked_config
from pepo_launch.settings.overrides import given
from pepo_launch.settings.resuming import run_config
from pepo_launch.settings.text import TEXT_KEYS
from pepo_rl.config.diff import DEFAULTS
from pepo_rl.config.schema import Config

# What Hydra reads as Python does.
_WHOLE = re.compile(r"-?(0|[1-9][0-9]*)")
_NUMBER = re.compile(rf"{_WHOLE.pattern}(\.[0-9]+)?(e[-+]?[0-9]+)?")
_PATH = re.compile(r"[\w.+-]*(/[\w.+-]+)+", re.ASCII)


class CellConfigs:
    def __init__(self) -> None:
        # By the words that are no numbers: the first such cell, and the ${references} in its settings.
        self._first: dict[tuple[Any, ...], tuple[Config, str]] = {}

    def load(self, words: Sequence[str]) -> Config:
        """What `run_config` gives."""
        return run_config(words, self._compose)

    def _compose(self, words: Sequence[str]) -> Config:
        values = given(words)
        plain = {key: text for key, text in values.items() if _is_plain(key, text)}
        shape = tuple((key, None if key in plain else text) for key, text in values.items())
        if shape not in self._first:
            config = unchecked_config(words)
            settings = OmegaConf.to_yaml(composed(hydra_overrides(words)))
            self._first[shape] = copy.deepcopy(config), " ".join(re.findall(r"\$\{.*", settings))
            return config
        first, references = self._first[shape]
        config = copy.deepcopy(first)
        if any(key.rpartition(".")[2] in references for key in plain) or not _set(config, plain):
            return unchecked_config(words)
        return config


def _is_plain(key: str, text: str) -> bool:
    if key == "run.dir":
        return bool(_PATH.fullmatch(text))
    return key in DEFAULTS and key not in TEXT_KEYS and bool(_NUMBER.fullmatch(text))


def _set(config: Config, texts: Mapping[str, str]) -> bool:
    """Sets each value, with the type of the value it replaces. False if Hydra must parse it."""
    for key, text in texts.items():
        *groups, name = key.split(".")
        owner = reduce(getattr, groups, config)
        kind = type(getattr(owner, name))
        if not (key == "run.dir" or kind is float or (kind is int and _WHOLE.fullmatch(text))):
            return False
        setattr(owner, name, kind(text))
    return True
