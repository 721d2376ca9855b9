"""A hash of a function, with all that it refers to, that is the same in the next process."""

import io
from typing import Any

from datasets.fingerprint import Hasher
from datasets.utils._dill import Pickler


def function_hash(function: Any) -> str:
    """That of `datasets`, wherever it is stable: the names of runs' files and folders hold it."""
    _Pickler(pickled := io.BytesIO(), recurse=True).dump(function)
    return Hasher.hash_bytes(pickled.getvalue())


class _Pickler(Pickler):
    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        # `x in {"a", "b"}` compiles to a frozenset. `datasets` sorts neither that nor a set of sets.
        if (type(obj) is frozenset and len(obj) > 1 and not _has_fixed_order(obj)) or (
            type(obj) is set and len(obj) > 1 and _holds_sets(obj)
        ):
            obj = type(obj).__name__, *sorted(map(function_hash, obj))
        super().save(obj, save_persistent_id)


def _has_fixed_order(items: Any) -> bool:
    """Numbers have the same hash in every process. Text, None and classes do not."""
    return all(
        _has_fixed_order(item) if type(item) in (tuple, frozenset) else type(item) in (bool, int, float)
        for item in items
    )


def _holds_sets(items: Any) -> bool:
    return any(type(item) is frozenset or (type(item) is tuple and _holds_sets(item)) for item in items)
