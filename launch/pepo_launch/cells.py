"""From a sweep's words to its cells, each with its own words and folder."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, RangeSweep

from pepo_launch.config_files import GROUPS, option_text, options
from pepo_launch.words import given, is_hydras, normalise
from pepo_rl.errors import UserError
from pepo_rl.settings_diff import decisive, digest

MULTIRUN = frozenset({"-m", "--multirun"})
_MOST_CELLS = 10_000
_LONGEST_VALUE = 40
_LONGEST_NAME = 200  # file systems allow 255 bytes


@dataclass(frozen=True)
class Cell:
    name: str
    words: list[str]  # for `pepo train`, run.dir included


@dataclass(frozen=True)
class Sweep:
    folder: Path
    cells: list[Cell]
    launcher: list[str]  # Hydra's own words, which say where the cells run


def expand(words: Sequence[str]) -> Sweep:
    launcher = [word for word in words if is_hydras(word)]
    words = [word for word in words if word not in launcher and word not in MULTIRUN]
    name = given(words).get("sweep")
    shipped = _overrides(_shipped(name) if name is not None else [])
    typed = _overrides([word for word in words if "sweep" not in given([word])])
    place = typed.pop("run.dir", None)
    if place and place.is_sweep_override():
        raise UserError("run.dir cannot be swept: it is the folder that holds every cell's own")
    overrides = shipped | typed
    # A shipped sweep that is narrowed, as with seed=0, keeps its folders' names.
    swept = {key for key, override in [*shipped.items(), *typed.items()] if override.is_sweep_override()}
    values = {key: _values(key, override) for key, override in overrides.items()}
    if math.prod(map(len, values.values())) > _MOST_CELLS:
        raise UserError(f"the sweep has more than {_MOST_CELLS:,} cells, which is the limit")
    if place and place.value() not in (None, ""):
        folder = Path(str(place.value()).replace("\\${", "${"))
    else:
        folder = _default_folder(name, {key: values[key][0] for key in typed if key not in swept}, swept)

    cells = []
    for combination in itertools.product(*values.values()):
        settings = dict(zip(values, combination, strict=True))
        cell = cell_name({key: settings[key] for key in swept})
        cell_words = [f"{key}={value}" for key, value in settings.items()]
        cells.append(Cell(cell, [*cell_words, f"run.dir={folder / cell}"]))
    return Sweep(folder, cells, launcher)


def cell_name(values: Mapping[str, str]) -> str:
    """The same values give the same name, whatever their order and whichever other cells there are."""
    name = "_".join(f"{_label(key)}-{_label(values[key])}" for key in sorted(values)) or "run"
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 9]}+{digest(name)}"


def _label(text: str) -> str:
    """Plain text stands as it is. Any other gets `+` and a hash, so that no two values share a label."""
    quoted_word = re.fullmatch(r"""(['"])([\w./-]+)\1""", text, re.ASCII)
    if quoted_word and _parse(f"key={quoted_word[2]}").value() == quoted_word[2]:
        text = quoted_word[2]  # the quotes change nothing, unlike those of '1'
    could_be_two_keys = re.search(r"_[\w.]+-", text)
    if (
        re.fullmatch(rf"[\w.-]{{1,{_LONGEST_VALUE}}}", text, re.ASCII)
        and ".." not in text
        and not could_be_two_keys
    ):
        return text
    readable = re.sub(r"([^A-Za-z0-9.]|\.\.+)+", "-", text)[-_LONGEST_VALUE:].strip("-.")
    return f"{readable}+{digest(text)}"


def _shipped(name: str) -> list[str]:
    if name not in options("sweep"):
        raise UserError(f"there is no sweep {name!r}; choose from {', '.join(options('sweep'))}")
    text = option_text("sweep", name)
    return [f"{key}={value}" for key, value in yaml.load(text, yaml.BaseLoader).items()]


def _overrides(words: Sequence[str]) -> dict[str, Override]:
    overrides = OverridesParser.create().parse_overrides([normalise(word, sweep=True) for word in words])
    return {override.key_or_group: override for override in overrides}


def _parse(word: str) -> Override:
    return OverridesParser.create().parse_override(word)


def _values(key: str, override: Override) -> list[str]:
    """In Hydra's syntax, each once."""
    value = override.value()
    if not override.is_sweep_override():
        return [override.get_value_string()]
    if not override.is_discrete_sweep():
        raise UserError(f"{override.input_line} is not a list of values; use a,b,c or range(start,stop,step)")
    if isinstance(value, Glob) and key not in GROUPS:
        raise UserError(f"{override.input_line}: glob() chooses among the options of {', '.join(GROUPS)}")
    if (
        isinstance(value, RangeSweep)
        and len(list(itertools.islice(value.range(), _MOST_CELLS + 1))) > _MOST_CELLS
    ):
        raise UserError(f"{override.input_line} gives more than {_MOST_CELLS:,} cells, which is the limit")
    values = value.filter(options(key)) if isinstance(value, Glob) else list(override.sweep_string_iterator())
    if not values:
        raise UserError(f"{override.input_line} gives no values")
    return list({_label(text): text for text in values}.values())


def _default_folder(name: str | None, fixed: Mapping[str, str], swept: set[str]) -> Path:
    """Swept values and settings that change no result are left out, so more seeds join the same sweep."""
    chosen = decisive(fixed) | {key: fixed[key] for key in fixed if key == "recipe"}
    if name and not chosen:
        return Path("runs", name)
    return Path("runs", f"{name or 'sweep'}-{digest([chosen, sorted(swept)])}")
