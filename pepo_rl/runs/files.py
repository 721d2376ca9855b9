"""Files and folders that are complete or absent."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pepo_rl.runs.lock import check_lease


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft path to write, as a file or a folder, which takes `path`'s place only on success."""
    # Named after the lease, so that a run which has lost it never writes in its successor's draft.
    draft = path.with_name(f".{path.name}.partial{check_lease(path)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove(draft)
    try:
        yield draft
        for private in draft.glob("*.safetensors"):  # safetensors ignores the umask, which locks a team out
            with suppress(OSError):
                private.chmod(draft.stat().st_mode & 0o666)
        for written in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
            _flush(written)
        check_lease(path)
        if path.is_dir():
            discard(path)
        draft.replace(path)
        _flush(path.parent)  # or a power cut could keep the removal of an older checkpoint, and lose this
    finally:
        _remove(draft)


def discard(path: Path) -> None:
    """Renames first, so that a kill leaves no half-deleted folder under the real name."""
    check_lease(path)
    doomed = path.with_name(f".{path.name}.partial-removal")
    _remove(doomed)
    _remove(path.rename(doomed))


def remove_leftovers(folder: Path) -> None:
    """Deletes what interrupted writes and removals left behind. Nothing may be writing in the folder."""
    check_lease(folder)
    for path in list(folder.rglob(".*.partial*")):
        _remove(path)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # some file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
