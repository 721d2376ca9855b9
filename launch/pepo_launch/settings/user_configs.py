"""Lets Hydra compose a user's files with ours, and gives the result as words that need no file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from pepo_launch.settings.compose import composed
from pepo_launch.settings.config_files import GROUPS, option_text, options
from pepo_launch.settings.overrides import implied_custom, is_hydras, quoted, typed
from pepo_launch.settings.yaml_file import SettingsFile, by_key, leaves
from pepo_launch.settings.yaml_text import parse_yaml, read_as_typed
from pepo_rl.config.keys import Role
from pepo_rl.config.schema import Behaviour, has_role
from pepo_rl.errors import UserError

_LABELLED = ("recipe", "method")  # a user's own has a name, which tables show


class _UsersFiles(FileConfigSource):
    """Those that Hydra opens, such as an own recipe, are read as the file of settings is."""

    @staticmethod
    def scheme() -> str:
        return "typed"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        try:
            parse_yaml(text := path.read_text("utf-8-sig"))
            header = self._get_header_dict(text)
            package = header["package"] or os.path.dirname(config_path).replace("/", ".")
            tree = read_as_typed(text, package.removeprefix("_global_").strip("."))
            by_key(tree)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(tree), header)


SourcesRegistry.instance().register(_UsersFiles)
ConfigStore.instance().store(
    "general", yaml.safe_load(option_text(".", "config").replace("recipe: quickstart", "recipe: general"))
)


def all_options(group: str, folders: Sequence[Path]) -> list[str]:
    own = [path.stem for folder in folders for path in (folder / group).glob("*.yaml")]
    return sorted({*(options(group) if group in (*GROUPS, "sweep") else ()), *own})


def check_option(group: str, name: str, folders: Sequence[Path]) -> None:
    if name not in (known := all_options(group, folders)):
        hint = "; add -m to sweep" if "," in name and group != "sweep" else ""
        raise UserError(f"there is no {group} {name!r}; choose from {', '.join(known)}{hint}")


def as_words(
    file: SettingsFile, folders: Sequence[Path], choices: Mapping[str, str], behaviour: Behaviour
) -> dict[str, str]:
    """By key. `choices` are the groups' options that were typed."""
    values = dict(file.values)
    scheme = _UsersFiles.scheme() if behaviour.text_as_typed else FileConfigSource.scheme()
    compose = partial(_composed, file, folders, scheme)
    groups = {key: str(values.pop(key)) for key in GROUPS if key in values}
    if file.saved:
        # It holds every key, so only those that it changed may outlast another recipe or method.
        later = {key: name for key, name in choices.items() if key in GROUPS and name in options(key)}
        choices = {key: name for key, name in choices.items() if key not in later}
        known = {key: name for key, name in groups.items() if name in all_options(key, folders)}
        settings = compose(values, known, choices)
        settings |= {key: groups[key] for key in _LABELLED if key in groups and key not in choices}
        is_sapo = settings["loss.objective"] == "sapo"  # whose denominator has another default
        words = _words(settings, {"recipe", *choices, *["loss.denominator"] * is_sapo})
        return {key: word for key, word in words.items() if key.removesuffix(".label") not in later} | later
    for key in implied_custom(groups | values):
        (groups if key in GROUPS else values)[key] = "custom"
    settings, explicit = compose(values, groups, choices), {*choices, *groups, *values}
    if not behaviour.general_recipe:
        return _words(settings, explicit)
    if "recipe" not in explicit and (file.defaults or choices.keys() - set(GROUPS)):
        # Other files are taken in. What they set is the same under either default recipe.
        other, ours = compose(values, groups, choices, base="general"), _built_in("recipe=general")
        explicit |= {
            key for key, value in _built_in().items() if value != ours[key] and settings[key] == other[key]
        }
    words = _words(settings, explicit)
    if "method" not in explicit | dict(listed_options(file)).keys():
        recipe = [f"recipe={words['recipe']}"] if "recipe" in words else []
        if words.get("method") == _built_in(*recipe)["method"]:
            del words["method"]  # a resumed run may have another
    return words


def listed_options(file: SettingsFile) -> Iterator[tuple[str, Any]]:
    """The groups in its defaults list, each with its option."""
    for entry in file.defaults:
        for group, name in entry.items() if isinstance(entry, dict) else ():
            yield group.removeprefix("override ").lstrip("/"), name


def _composed(
    file: SettingsFile,
    folders: Sequence[Path],
    scheme: str,
    values: Mapping[str, Any],
    groups: Mapping[str, str],
    choices: Mapping[str, str],
    base: str = "config",
) -> dict[str, Any]:
    """The file becomes Hydra's primary config, with ours first in its defaults list."""
    for group, name in {**groups, **choices}.items():
        check_option(group, name, folders)
    listed = dict(listed_options(file))
    overrides = [{f"override {key}": name} for key, name in {**listed, **groups}.items() if key in GROUPS]
    own = [entry for entry in file.defaults if not _is_ours(entry)]
    node = OmegaConf.create({"defaults": [base, *own, *["_self_"] * ("_self_" not in own), *overrides]})
    for key, value in values.items():
        OmegaConf.update(node, key, [value] if key == "rollout.stop" and isinstance(value, str) else value)
    ConfigStore.instance().store("own", node)
    search = ",".join(quoted(f"{scheme}://{folder}") for folder in folders)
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
    implied = _built_in(*(f"{key}={name}" for key, name in ours.items()))
    for key in GROUPS:
        if key not in _LABELLED and (key in explicit or settings[key] != implied[key]):
            ours[key] = settings[key]
    implied = _built_in(*(f"{key}={name}" for key, name in ours.items()))
    if ours.get("recipe") == "quickstart" and "recipe" not in explicit:
        del ours["recipe"]  # the default depends on the other words
    labels = {f"{key}.label": settings[key] for key in _LABELLED if settings[key] not in options(key)}
    changed = {key for key, value in settings.items() if key not in implied or value != implied[key]}
    keys = [key for key in settings if key in changed | explicit and key not in GROUPS]
    return ours | labels | {key: typed(settings[key]) for key in keys}


@cache
def _built_in(*choices: str) -> Mapping[str, Any]:
    return _flat(list(choices), "config")


def _flat(overrides: list[str], primary: str) -> dict[str, Any]:
    """With references to other keys left as they are."""
    tree: Any = OmegaConf.to_container(composed(overrides, primary=primary))
    return {key: value for key, value in leaves(tree) if not has_role(key, Role.INTERNAL)}
