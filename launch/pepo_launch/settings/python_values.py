"""Turns functions and rows that were given as values into files, which the settings then name.

Each file is named after its content, so the same values resume a run, and edited ones count as a change.
"""

import hashlib
import inspect
import io
import json
import os
import pickle
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, cached_property, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, NewType

import cloudpickle

from pepo_rl.config.data import Source
from pepo_rl.config.keys import Role
from pepo_rl.config.schema import has_role
from pepo_rl.errors import UserError
from pepo_rl.runs.files import replacing
from pepo_rl.user_code.imports import NOT_THE_USERS, find_modules, is_installed
from pepo_rl.user_code.loading import CACHED, PICKLED

_Cached = type(cache(print))


class Values:
    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}
        self._names: dict[int, str] = {}  # by the value's id

    def named(self, key: str, value: Any, folder: Path) -> Any:
        """The value, with a path in `folder` in place of each function or set of rows."""
        if has_role(key, Role.ROWS) and _is_rows(value):
            name = self._once(value, lambda: self._rows(key, value))
            return {"path": str(folder / name), "name": name.partition("-")[0]}
        if has_role(key, Role.ROWS) and isinstance(value, Mapping) and _is_rows(value.get("path")):
            own = {name: self.named(key, item, folder) for name, item in value.items() if name != "path"}
            return self.named(key, value["path"], folder) | own
        if has_role(key, Role.FUNCTION) and callable(value):
            return _importable(value) or str(folder / self._once(value, lambda: self._function(key, value)))
        if isinstance(value, Mapping):
            return {name: self.named(key, item, folder) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.named(key, item, folder) for item in value]
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        value = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(value, str | int | float | list | None):
            raise UserError(f"{key} cannot be a {type(value).__name__}")
        return value

    def write(self, folder: Path) -> None:
        try:
            for name, content in self._files.items():
                with replacing(folder / name) as draft:
                    draft.write_bytes(content)
        except OSError as error:
            raise UserError(f"run.dir: cannot write in {folder.parent}: {error.strerror}") from error

    def _once(self, value: Any, make: Callable[[], str]) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = make()
        return self._names[id(value)]

    def _rows(self, key: str, rows: Any) -> str:
        try:
            content = b"".join(json.dumps(row, default=_plain).encode() + b"\n" for row in rows)
        except TypeError as error:
            raise UserError(f"{key}: a row holds more than text, numbers, lists and dicts: {error}") from None
        role = key.partition(".")[2]
        earlier = sum(name.startswith(role) and name.endswith(".jsonl") for name in self._files)
        name = f"{role}{earlier + 1 if earlier else ''}-{hashlib.sha256(content).hexdigest()[:16]}.jsonl"
        self._files[name] = content
        return name

    def _function(self, key: str, function: Callable[..., Any]) -> str:
        from pepo_launch.settings.function_hash import function_hash  # `datasets` is slow to import

        own = getattr(function, "func", function)  # of a partial
        name = re.sub(r"\W", "", getattr(own, "__name__", type(own).__name__), flags=re.ASCII) or "function"
        try:
            file, content = f"{name}-{function_hash(function)}{PICKLED}", _pickled({name: function})
        except Exception as error:  # each kind of object refuses in its own way
            raise UserError(
                f"{key}: {name} cannot be sent to the run's process ({error}); make that object inside the "
                "function, or move both to a file"
            ) from error
        self._files[file] = content
        return f"{file}:{name}"


def _is_rows(value: Any) -> bool:
    """A list of dicts is a mix of sources if each has a path and only a source's keys."""
    if isinstance(value, list) and value and all(isinstance(row, Mapping) for row in value):
        return not all("path" in row and row.keys() <= Source.__annotations__.keys() for row in value)
    datasets = sys.modules.get("datasets")
    return bool(datasets) and isinstance(value, datasets.Dataset)  # type: ignore[union-attr]


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it has a {type(value).__name__}")


def _importable(function: Any) -> str | None:
    """`module:name` or `file.py:name`, for a function at the top of a file, which the run then reads."""
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    if not module or getattr(module, name, None) is not function or not (home := _home(module)):
        return None
    plain = "." not in module.__name__ and not hasattr(module, "__path__") and not is_installed(home)
    return f"{module.__file__ if plain else module.__name__}:{name}"


def _home(module: ModuleType) -> Path | None:
    """The folder on the search path from which a new process would import this very module."""
    file = vars(module).get("__file__")
    for folder in map(Path, sys.path) if file and module.__name__ != "__main__" else ():
        found = dict(find_modules(module.__name__, [folder])).get(module.__name__)
        if found and found.resolve() == Path(str(file)).resolve():
            return folder.absolute()
    return None


def _pickled(value: Any) -> bytes:
    """First the user's modules that it refers to, with their homes; then itself."""
    needed: dict[str, str] = {}

    with ExitStack() as stack:

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, item: Any) -> Any:
                defined = inspect.isfunction(item) or inspect.isclass(item) or isinstance(item, _Cached)
                module = (
                    item if inspect.ismodule(item) else sys.modules.get(item.__module__) if defined else None
                )
                if module and _is_users(module) and module.__name__ not in needed:
                    if home := _home(module):
                        needed[CACHED + module.__name__ if isinstance(item, _Cached) else module.__name__] = (
                            str(home)
                        )
                    elif module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                        cloudpickle.register_pickle_by_value(module)
                        stack.callback(cloudpickle.unregister_pickle_by_value, module)
                return _rebuilt(item) or super().reducer_override(item)

        Pickler(body := io.BytesIO()).dump(value)
    return pickle.dumps(dict(sorted(needed.items()))) + body.getvalue()


def _rebuilt(item: Any) -> tuple[Any, ...] | None:
    """How to make what pickle would only name, though the run's process has no such name; or would refuse."""
    if isinstance(item, cached_property):
        return cached_property, (item.func,), {"attrname": item.attrname}
    if isinstance(item, NewType) and item.__module__ == "__main__":
        return NewType, (item.__name__, item.__supertype__)
    if isinstance(item, _Cached) and not _is_found_by_name(item):
        return _cached, (item.__wrapped__, item.cache_parameters())
    return None


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _is_found_by_name(function: Any) -> bool:
    module = sys.modules.get(function.__module__)
    if not module or getattr(module, function.__qualname__, None) is not function:
        return False
    return bool(_home(module)) or not (_is_users(module) or module.__name__ == "__main__")


def _is_users(module: ModuleType) -> bool:
    file, top = vars(module).get("__file__"), module.__name__.partition(".")[0]
    return bool(file) and top not in (*NOT_THE_USERS, "__main__") and not is_installed(Path(str(file)))
