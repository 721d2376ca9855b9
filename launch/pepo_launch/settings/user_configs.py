"""Lets Hydra compose a user's files with ours, and gives the result as words that need no file."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from pepo_launch.settings.compose import composed
from pepo_launch.settings.config_files import GROUPS, options
from pepo_launch.settings.overrides import CUSTOM, is_hydras, quoted, typed
from pepo_launch.settings.yaml_file import SettingsFile, leaves
from pepo_rl.errors import UserError

_LABELLED = ("recipe", "method")  # a user's own has a name, which tables show


def all_options(group: str, folders: Sequence[Path]) -> list[str]:
    own = [path.stem for folder in folders for path in (folder / group).glob("*.yaml")]
    return sorted({*(options(group) if group in (*GROUPS, "sweep") else ()), *own})


def check_option(group: str, name: str, folders: Sequence[Path]) -> None:
    if name not in (known := all_options(group, folders)):
        hint = "; add -m to sweep" if "," in name and group != "sweep" else ""
        raise UserError(f"there is no {group} {name!r}; choose from {', '.join(known)}{hint}")


def as_words(file: SettingsFile, folders: Sequence[Path], choices: Mapping[str, str]) -> dict[str, str]:
    """By key. `choices` are the groups' options that were typed."""
    values = dict(file.values)
    groups = {key: str(values.pop(key)) for key in GROUPS if key in values}
    if file.saved:
        # It holds every key, so only those that it changed may outlast another recipe or method.
        later = {key: name for key, name in choices.items() if key in GROUPS and name in options(key)}
        choices = {key: name for key, name in choices.items() if key not in later}
        known = {key: name for key, name in groups.items() if name in all_options(key, folders)}
        settings = _composed(file, folders, values, known, choices)
        settings |= {key: groups[key] for key in _LABELLED if key in groups and key not in choices}
        is_sapo = settings["loss.objective"] == "sapo"  # whose denominator has another default
        words = _words(settings, {"recipe", *choices, *["loss.denominator"] * is_sapo})
        return {key: word for key, word in words.items() if key.removesuffix(".label") not in later} | later
    for key, (function, *_) in CUSTOM.items():
        if values.get(function) and key not in groups | values:
            (groups if key in GROUPS else values)[key] = "custom"
    return _words(_composed(file, folders, values, groups, choices), {*choices, *groups, *values})


def listed_options(file: SettingsFile) -> Iterator[tuple[str, Any]]:
    """The groups in its defaults list, each with its option."""
    for entry in file.defaults:
        for group, name in entry.items() if isinstance(entry, dict) else ():
            yield group.removeprefix("override ").lstrip("/"), name


def _composed(
    file: SettingsFile,
    folders: Sequence[Path],
    values: Mapping[str, Any],
    groups: Mapping[str, str],
    choices: Mapping[str, str],
) -> dict[str, Any]:
    """The file becomes Hydra's primary config, with ours first in its defaults list."""
    for group, name in {**groups, **choices}.items():
        check_option(group, name, folders)
    listed = dict(listed_options(file))
    overrides = [{f"override {key}": name} for key, name in {**listed, **groups}.items() if key in GROUPS]
    own = [entry for entry in file.defaults if not _is_ours(entry)]
    node = OmegaConf.create({"defaults": ["config", *own, *["_self_"] * ("_self_" not in own), *overrides]})
    for key, value in values.items():
        OmegaConf.update(node, key, [value] if key == "rollout.stop" and isinstance(value, str) else value)
    ConfigStore.instance().store("own", node)
    search = ",".join(quoted(f"file://{folder}") for folder in folders)
    words = [f"{'+' * (key not in (*GROUPS, *listed))}{key}={name}" for key, name in choices.items()]
    return _flat([f"hydra.searchpath=[{search}]", *words], "own")


def _is_ours(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return entry in ("config", "schema")
    groups = (group.removeprefix("override ").lstrip("/") for group in entry)
    return any(group in GROUPS or is_hydras(group) for group in groups)


def _words(settings: Mapping[str, Any], explicit: set[str]) -> dict[str, str]:
    """The closest built-in options, plus each key that is `explicit` or differs from their values."""
    ours = {key: settings[key] for key in _LABELLED if settings[key] in options(key)}
    implied = _flat([f"{key}={name}" for key, name in ours.items()])
    for key in GROUPS:
        if key not in _LABELLED and (key in explicit or settings[key] != implied[key]):
            ours[key] = settings[key]
    implied = _flat([f"{key}={name}" for key, name in ours.items()])
    if ours.get("recipe") == "quickstart" and "recipe" not in explicit:
        del ours["recipe"]  # `pepo eval` has another default
    labels = {f"{key}.label": settings[key] for key in _LABELLED if settings[key] not in options(key)}
    changed = {key for key, value in settings.items() if key not in implied or value != implied[key]}
    keys = [key for key in settings if key in changed | explicit and key not in GROUPS]
    return ours | labels | {key: typed(settings[key]) for key in keys}


def _flat(overrides: list[str], primary: str = "config") -> dict[str, Any]:
    """With references to other keys left as they are."""
    tree: Any = OmegaConf.to_container(composed(overrides, primary=primary))
    return dict(leaves(tree))
