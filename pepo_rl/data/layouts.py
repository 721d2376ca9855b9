"""Picks the files of one split from a folder or a hub repository, by the hub's conventions."""

import json
import re
from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from pepo_rl.data.rows import SUFFIXES, suffix
from pepo_rl.data.settings import Role, Source
from pepo_rl.errors import UserError

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
}
_UNNAMED = "unnamed"
_PREFERRED = {"train": ("train", _UNNAMED), "eval": ("test", "validation")}
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json")
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})")


def pick_files(source: Source, role: Role, names: list[str], read: Callable[[str], str]) -> list[str]:
    """`names` are all the files there, relative to the top; `read` gives the text of one."""
    try:
        splits = _splits(source, names, read)
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"the list of its files is damaged ({type(error).__name__}: {error})") from None
    if not splits:
        raise UserError(f"it holds no data file ({', '.join(SUFFIXES)})")
    if source.split:
        wanted = [source.split, _UNNAMED] if source.split == "train" else [source.split]
    else:
        wanted = [*_PREFERRED[role], *(splits if len(splits) == 1 else ())]
    split = next((name for name in wanted if name in splits), None)
    if split is None:
        have = ", ".join(splits)
        raise UserError(f"it has no split {wanted[0]!r}; choose among {have} as {source.path}:SPLIT")
    if not source.split and split == "train" and _UNNAMED in splits:
        raise UserError(
            f"{splits[split][0]} is named as a train split and {splits[_UNNAMED][0]} is not; "
            f"write {source.path}:train for that split alone, or a glob for all the files"
        )
    _check_complete(splits[split], split, set(names))
    return splits[split]


def _splits(source: Source, names: list[str], read: Callable[[str], str]) -> dict[str, list[str]]:
    def saved(folder: str) -> list[str]:
        return [folder + file["filename"] for file in json.loads(read(folder + "state.json"))["_data_files"]]

    data = sorted(name for name in names if _is_data(name))
    if "README.md" in names and (configs := _card_configs(read("README.md"))):
        config = _choose(configs, source)
        if "data_files" in config:
            return _listed(config["data_files"], config.get("data_dir"), data)
        return _by_name(data, config.get("data_dir"))
    if source.config not in (None, "default"):
        if not (splits := _by_name(data, source.config)):
            raise UserError(f"it has no config {source.config!r}")
        return splits
    if "dataset_dict.json" in names:
        return {split: saved(f"{split}/") for split in json.loads(read("dataset_dict.json"))["splits"]}
    if "state.json" in names and "dataset_info.json" in names:
        return {_UNNAMED: saved("")}
    return _by_name(data, None)


def _is_data(name: str) -> bool:
    parts = name.split("/")
    hidden = any(part.startswith((".", "__")) for part in parts)
    return suffix(name) in SUFFIXES and parts[-1] not in _NOT_DATA and not hidden


def _card_configs(card: str) -> list[dict[str, Any]]:
    import yaml

    front = re.match(r"\s*---\s*\n(.*?)\n---", card, re.DOTALL)
    try:
        return yaml.safe_load(front[1])["configs"] if front and "configs:" in front[1] else []
    except yaml.YAMLError as error:
        raise ValueError(f"README.md: {error}") from None


def _choose(configs: list[dict[str, Any]], source: Source) -> dict[str, Any]:
    by_name = {str(config["config_name"]): config for config in configs}
    defaults = [name for name, config in by_name.items() if config.get("default") or len(configs) == 1]
    name = source.config or (defaults[0] if defaults else "default")
    if name not in by_name:
        have = ", ".join(by_name)
        raise UserError(f"it has no config {name!r}; choose among {have} as {source.path}:CONFIG:SPLIT")
    return by_name[name]


def _listed(entries: Any, folder: str | None, data: list[str]) -> dict[str, list[str]]:
    if isinstance(entries, str) or isinstance(entries[0], str):
        entries = [{"split": "train", "path": entries}]
    splits: dict[str, list[str]] = {}
    for entry in entries:
        files: list[str] = []
        for pattern in [entry["path"]] if isinstance(entry["path"], str) else entry["path"]:
            pattern = f"{folder.rstrip('/')}/{pattern}" if folder else pattern
            parts = pattern.removeprefix("./").split("/")
            # A pattern that matches nothing stays, to be reported as a missing file.
            files += [name for name in data if _matches(name.split("/"), parts)] or [pattern]
        splits[str(entry["split"])] = list(dict.fromkeys(files))
    return splits


def _matches(parts: list[str], pattern: list[str]) -> bool:
    if not parts or not pattern:
        return parts == pattern
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern) or len(pattern) == 1
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _by_name(data: list[str], folder: str | None) -> dict[str, list[str]]:
    prefix = f"{folder.rstrip('/')}/" if folder else ""
    splits: dict[str, list[str]] = {}
    for name in data:
        if name.startswith(prefix):
            words = re.findall(r"[a-z]+", name.removeprefix(prefix).lower())
            shard = re.fullmatch(r"data/(\w+)-\d{5}-of-\d{5}.*", name.removeprefix(prefix))
            split = next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), _UNNAMED)
            splits.setdefault(shard[1] if shard else split, []).append(name)
    return splits


def _check_complete(files: list[str], split: str, present: set[str]) -> None:
    if missing := [name for name in files if name not in present]:
        raise UserError(f"the split {split!r} needs {missing[0]}, which is not there")
    shards = [(match[1], int(match[3])) for name in files if (match := _SHARD.match(name))]
    for (stem, total), found in Counter(shards).items():
        if found < total:
            raise UserError(f"it has only {found} of the {total} files {stem}-*-of-{total:05d}")
