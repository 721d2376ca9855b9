"""Keeps problems in an unnamed temporary file, so that a dataset's size costs disk and not memory."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pepo_rl.errors import UserError
from pepo_rl.records import Problem

_LARGE = 1 << 16  # characters; a longer cell is read only when it is used
_BUFFER = 1 << 20


class _Span(NamedTuple):
    start: int
    size: int


class ProblemStore:
    def __init__(self) -> None:
        # Reads go through pread, which threads and forked processes can share.
        self._file, name = tempfile.mkstemp(prefix="pepo-data-")
        os.unlink(name)
        weakref.finalize(self, os.close, self._file)
        self._starts, self._sizes = array("q"), array("q")
        self._pending, self._written = bytearray(), 0

    def append(self, problem: Problem) -> int:
        cells = {
            name: self._write(value) if isinstance(value, str) and len(value) > _LARGE else value
            for name, value in problem.columns.items()
        }
        start, size = self._write((problem.id, problem.messages, problem.answer, cells))
        self._starts.append(start)
        self._sizes.append(size)
        return len(self._starts) - 1

    def __getitem__(self, slot: int) -> Problem:
        name, messages, answer, cells = self.read(_Span(self._starts[slot], self._sizes[slot]))
        large = any(isinstance(value, _Span) for value in cells.values())
        return Problem(name, messages, answer, _StoredColumns(self, cells) if large else cells)

    def read(self, span: _Span) -> Any:
        self.flush()
        return pickle.loads(os.pread(self._file, span.size, span.start))

    def flush(self) -> None:
        try:
            while self._pending:
                done = os.write(self._file, self._pending)
                self._written += done
                del self._pending[:done]
        except OSError as error:
            raise UserError(
                f"the problems do not fit in {tempfile.gettempdir()} ({error.strerror}); "
                "set TMPDIR to a folder with room for a copy of the dataset"
            ) from None

    def _write(self, value: Any) -> _Span:
        start = self._written + len(self._pending)
        self._pending += (blob := pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        if len(self._pending) > _BUFFER:
            self.flush()
        return _Span(start, len(blob))

    def __reduce__(self) -> Any:
        raise TypeError("a corpus stays in the process that loaded it; send its prompts instead")


class _StoredColumns(Mapping[str, Any]):
    """Columns whose large cells stay on disk. Sent to another process, they arrive as a plain dict."""

    def __init__(self, store: ProblemStore, cells: dict[str, Any]) -> None:
        self._store, self._cells = store, cells

    def __getitem__(self, name: str) -> Any:
        value = self._cells[name]
        return self._store.read(value) if isinstance(value, _Span) else value

    def __contains__(self, name: object) -> bool:
        return name in self._cells

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
