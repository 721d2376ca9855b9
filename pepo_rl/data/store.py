"""Keeps vetted problems in the Arrow cache of `datasets`, so that a set costs disk once, and no memory."""

import logging
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

import pyarrow as pa

from pepo_rl.errors import UserError
from pepo_rl.records import Example, Problem

log = logging.getLogger(__name__)

Entries = Callable[[], Iterable[tuple[bytes, bytes]]]

_SCHEMA = pa.schema([(name, pa.list_(pa.binary())) for name in ("heads", "columns")])
_BLOCK = 1 << 20  # bytes in a row of the cache. One problem may have 200 bytes, or 200 MB of tests
_LARGE = 1 << 16  # longer columns are read only when they are used
SMALL_FILES = 1 << 20  # these are read again sooner than `datasets` is imported


def packed(problem: Problem) -> tuple[bytes, bytes]:
    example = (problem.continuation, problem.tool_schemas) if isinstance(problem, Example) else ()
    return pickle.dumps((problem.id, problem.messages, problem.answer, *example)), pickle.dumps(
        problem.columns
    )


class ProblemStore:
    """`entries` yields each packed problem, and then one pickled summary of the whole set."""

    def __init__(self, entries: Entries, files: list[str], settings: str, slow: bool = False) -> None:
        plain = not slow and all(file.endswith((".jsonl", ".json", ".csv", ".tsv")) for file in files)
        if plain and sum(map(os.path.getsize, files)) < SMALL_FILES:
            table = pa.Table.from_pylist(list(_blocks(entries)), _SCHEMA)
        else:
            table = _cached(entries, _fingerprint(files, settings))
        self._heads, self._columns = (
            pa.chunked_array([chunk.flatten() for chunk in column.chunks], pa.binary())
            for column in table.columns
        )
        self.summary = pickle.loads(self._heads[-1].as_buffer())

    def __getitem__(self, slot: int) -> Problem:
        name, messages, answer, *example = pickle.loads(self._heads[int(slot)].as_buffer())
        cells = self._columns[int(slot)].as_buffer()
        columns = _StoredColumns(cells) if cells.size > _LARGE else pickle.loads(cells)
        if example:
            return Example(name, messages, answer, columns, (), *example)
        return Problem(name, messages, answer, columns)


def _blocks(entries: Entries) -> Iterator[dict[str, list[bytes]]]:
    heads, columns, size = [], [], 0
    for head, cells in entries():
        heads.append(head)
        columns.append(cells)
        if (size := size + len(head) + len(cells)) > _BLOCK:
            yield {"heads": heads, "columns": columns}
            heads, columns, size = [], [], 0
    yield {"heads": heads, "columns": columns}


def _fingerprint(files: list[str], settings: str) -> str:
    """Of the files' bytes, the settings, and the code that reads and vets them."""
    package = Path(__file__).parents[1]
    digest = sha256(ascii((files, settings)).encode())
    code = [*package.glob("data/**/*.py"), *package.glob("rewards/**/*.py"), package / "cells.py"]
    for path in [*map(Path, files), *sorted(code)]:
        with open(path, "rb") as file:
            digest.update(file_digest(file, "sha256").digest())
    return f"pepo-{digest.hexdigest()[:32]}"


def _cached(entries: Entries, fingerprint: str) -> pa.Table:
    import datasets

    datasets.disable_progress_bars()

    def load(folder: str) -> pa.Table:
        try:
            return datasets.Dataset.from_generator(
                lambda: _blocks(entries),
                datasets.Features.from_arrow_schema(_SCHEMA),
                cache_dir=folder,
                fingerprint=fingerprint,
                writer_batch_size=1,
            ).data.table
        except datasets.exceptions.DatasetGenerationError as error:
            raise error.__cause__ or error from None

    cache = os.path.join(datasets.config.HF_DATASETS_CACHE, "pepo")
    try:
        return load(cache)
    except UserError:
        raise
    except (OSError, ValueError, IndexError) as error:
        log.warning(
            "the cache %s is damaged, full or read-only, so the data is read again (%s)", cache, error
        )
    try:
        with tempfile.TemporaryDirectory(
            ignore_cleanup_errors=True
        ) as folder:  # a mapped file outlives its name
            return load(folder)
    except OSError as error:
        raise UserError(
            f"the problems fit neither in {cache} nor in {tempfile.gettempdir()} ({error}); "
            "set HF_DATASETS_CACHE to a folder with room for a copy of the dataset"
        ) from None


class _StoredColumns(Mapping[str, Any]):
    """Columns that stay on disk. Sent to another process, they arrive as a plain dict."""

    def __init__(self, pickled: pa.Buffer) -> None:
        self._pickled = pickled

    def __getitem__(self, name: str) -> Any:
        return pickle.loads(self._pickled)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(pickle.loads(self._pickled))

    def __len__(self) -> int:
        return len(pickle.loads(self._pickled))

    def __reduce__(self) -> Any:
        return pickle.loads, (self._pickled.to_pybytes(),)
