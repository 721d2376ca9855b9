"""Files and folders that are complete or absent."""

import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pepo_rl.errors import UserError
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


def write_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with replacing(path) as draft, draft.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def read_lines(path: Path) -> list[dict[str, Any]]:
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except ValueError:
            if line.endswith((b"\n", b"\r")):  # or it is half written, by a run that is live or was killed
                raise UserError(f"{path}, line {number}, is not JSON") from None
    return records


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
