"""Files and folders that are complete or absent."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft path to write, as a file or a folder, which takes `path`'s place only on success."""
    draft = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove(draft)
    try:
        yield draft
        for written in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
            _flush(written)
        if path.is_dir():
            discard(path)
        draft.replace(path)
    finally:
        _remove(draft)


def discard(path: Path) -> None:
    """Renames first, so that a kill leaves no half-deleted folder under the real name."""
    doomed = path.with_name(f".{path.name}.partial-removal")
    _remove(doomed)
    _remove(path.rename(doomed))


def remove_leftovers(folder: Path) -> None:
    """Of writes and removals that a kill broke off. Nothing may be writing in the folder."""
    for path in list(folder.rglob(".*.partial*")):
        _remove(path)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
