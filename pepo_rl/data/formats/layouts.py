"""Picks the files of one split from a folder or a hub repository, as `datasets` would."""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from datasets import DatasetDict, load_from_disk
from datasets.data_files import DEFAULT_PATTERNS_ALL, get_data_patterns, resolve_pattern, sanitize_patterns
from datasets.utils.metadata import MetadataConfigs
from huggingface_hub import metadata_load

from pepo_rl.config.data import Source, Use
from pepo_rl.data.formats.reader import SUFFIXES, suffix
from pepo_rl.errors import UserError

Splits = dict[str, list[str]]

_UNNAMED = "unnamed"
_PREFERRED = {"train": ("train", _UNNAMED), "eval": ("test", "validation")}
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})")


def pick_files(source: Source, role: Use, names: list[str], locate: Callable[[str], str]) -> list[str]:
    """`names` are all the files there, relative to the top; `locate` gives the local path of one."""
    try:
        splits = _splits(source, names, locate)
    except UserError:
        raise
    except Exception as error:  # `datasets`, YAML and Arrow each have their own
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
    if missing := sorted(set(splits[split]) - set(names)):
        raise UserError(f"the split {split!r} needs {missing[0]}, which is not there")
    shards = [(match[1], int(match[3])) for name in splits[split] if (match := _SHARD.match(name))]
    for (stem, total), found in Counter(shards).items():
        if found < total:
            raise UserError(f"it has only {found} of the {total} files {stem}-*-of-{total:05d}")
    return splits[split]


def _splits(source: Source, names: list[str], locate: Callable[[str], str]) -> Splits:
    data = sorted(name for name in names if suffix(name) in SUFFIXES and Path(name).name != "state.json")
    card = metadata_load(locate("README.md")) if "README.md" in names else None
    if configs := MetadataConfigs.from_dataset_card_data(card or {}):
        name = source.config or configs.get_default_config_name() or "default"
        if name not in configs:
            have = ", ".join(configs)
            raise UserError(f"it has no config {name!r}; choose among {have} as {source.path}:CONFIG:SPLIT")
        folder = configs[name].get("data_dir") or ""
        if "data_files" not in configs[name]:
            return _by_name(data, folder)
        with _stand_ins({name: name for name in data}, folder) as (_, matching):
            listed = sanitize_patterns(configs[name]["data_files"])
            # A pattern that matches nothing stays, to be reported as a missing file.
            return {
                split: list(dict.fromkeys(name for each in patterns for name in matching(each) or [each]))
                for split, patterns in listed.items()
            }
    if source.config not in (None, "default"):
        if not (splits := _by_name(data, source.config or "")):
            raise UserError(f"it has no config {source.config!r}")
        return splits
    top = os.path.expanduser(source.path)
    if os.path.isdir(top) and (
        "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= set(names)
    ):
        saved = load_from_disk(top, keep_in_memory=False)
        return {
            split: [os.path.relpath(file["filename"], top) for file in rows.cache_files]
            for split, rows in (saved if isinstance(saved, DatasetDict) else {_UNNAMED: saved}).items()
        }
    return _by_name(data, "")


def _by_name(data: list[str], folder: str) -> Splits:
    """In lower case, or `datasets` would take Train.csv and Test.csv for one training set."""
    with _stand_ins({name: name.lower() for name in data}, folder.lower()) as (base, matching):
        if not (everything := matching("**")):
            return {}
        patterns = get_data_patterns(base)
        named = {} if patterns == DEFAULT_PATTERNS_ALL else patterns
        splits = {
            str(split): sorted({name for each in named[split] for name in matching(each)}) for split in named
        }
    rest = sorted(set(everything).difference(*splits.values()))
    return splits | ({_UNNAMED: rest} if rest else {})


@contextmanager
def _stand_ins(aliases: dict[str, str], folder: str) -> Iterator[tuple[str, Callable[[str], list[str]]]]:
    """Empty files for `datasets` to choose among, so that it needs no download and no network."""
    with tempfile.TemporaryDirectory() as top:
        names: dict[Path, list[str]] = {}
        for name, alias in aliases.items():
            if (path := Path(top, alias).resolve()).is_relative_to(Path(top).resolve()):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
                names.setdefault(path, []).append(name)
        base = os.path.join(top, folder)

        def matching(pattern: str) -> list[str]:
            try:
                # A card could name any address.
                found = [] if ":" in base + pattern else resolve_pattern(pattern, base)
            except FileNotFoundError:
                return []
            return sorted(name for file in found for name in names.get(Path(file).resolve(), []))

        yield base, matching
