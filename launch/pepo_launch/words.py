"""A command line's `key=value` words, as Hydra's parser needs them."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from pepo_launch.config_files import GROUPS
from pepo_rl.errors import UserError
from pepo_rl.settings_diff import DEFAULTS, OPEN_KEYS, open_key

KEYS = tuple(DEFAULTS)
# A comma in these is a comma, not a sweep.
_PROSE_KEYS = ("data.instruction", "data.system_prompt", "data.prompt_template")


def normalise(word: str, *, sweep: bool = False) -> str:
    """A command line's word as a Hydra override. Values that Hydra would reject or split are quoted."""
    key, equals, value = word.partition("=")
    key = key.lstrip("+")
    if not equals:
        example = f", such as model.path={word}" if os.path.isdir(word) else ""
        raise UserError(f"{word!r} is not a setting; write key=value{example}")
    if open_key(key):
        key = f"++{key}"
    elif key not in (*KEYS, *GROUPS):
        if key == "sweep":
            raise UserError(f"{word} names a sweep, which `pepo train -m` runs")
        if is_hydras(key):
            raise UserError(f"{word} says where a sweep's cells run, so it needs `pepo train -m`")
        close = difflib.get_close_matches(key, [*KEYS, *GROUPS, *OPEN_KEYS], 1)
        raise UserError(f"there is no key {key}" + (f"; did you mean {close[0]}?" if close else ""))
    already_quoted = value[:1] in ("'", '"')
    if key in _PROSE_KEYS and value != "null" and not (already_quoted and parses(key, value, sweep)):
        return f"{key}={quoted(value)}"
    if parses(key, value, sweep):
        return f"{key}={value}"
    return f"{key}={','.join(map(quoted, value.split(',') if sweep else [value]))}"


def given(words: Sequence[str]) -> dict[str, str]:
    """The keys that the words set, each with its last value as it was typed."""
    return {key.lstrip("+"): value for key, _, value in (word.partition("=") for word in words)}


def is_hydras(word: str) -> bool:
    return word.lstrip("+").startswith(("hydra.", "hydra/"))


def escaped(value: Any) -> Any:
    """Keeps OmegaConf from reading `${…}` in text as a reference to another key."""
    if isinstance(value, Mapping):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def quoted(value: str) -> str:
    return QuotedString(escaped(value), Quote.single).with_quotes()


def parses(key: str, value: str, sweep: bool) -> bool:
    try:
        override = OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        return False
    return sweep or not override.is_sweep_override()
