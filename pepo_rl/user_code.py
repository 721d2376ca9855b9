"""Loads a function that the user names as `file.py:name` or `module:name`."""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from pepo_rl.errors import UserError
from pepo_rl.own_imports import NOT_THE_USERS, find_modules, is_imported_as, is_installed, own_imports


def load_function(spec: str, key: str) -> Callable[..., Any]:
    """`key` is the setting that holds `spec`, for messages."""
    place, _, name = spec.rpartition(":")
    if not place or not name:
        raise UserError(f"{key} must be file.py:name or module:name, not {spec!r}")
    if place.endswith(".py") and not Path(place).expanduser().is_file():
        raise UserError(f"{key}: there is no file {place}")
    try:
        module = _import(place)
    except UserError as error:
        raise UserError(f"{key}: {error}") from error
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: importing {place} failed with {type(error).__name__}: {error}") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{key}: {place} has no function named {name!r}")
    return function


def _import(place: str) -> ModuleType:
    if place.endswith(".py"):
        return _import_file(place)
    _search_last(Path.cwd())
    for module, file in find_modules(place, [Path.cwd()]):
        if is_imported_as(module, file):
            own_imports(file, Path.cwd())  # refuses a clash of names
    return importlib.import_module(place)


def _import_file(place: str) -> ModuleType:
    path = Path(place).expanduser().resolve()
    # The name comes from the path, so that a user's math.py or random.py shadows nothing.
    name = "pepo_user_" + hashlib.sha256(bytes(path)).hexdigest()[:12]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        _search_last(path.parent)
        own_imports(path, path.parent)  # refuses a clash of names
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_last(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def source_digest(spec: str) -> str:
    """Changes with the function's file, or one of the user's that it imports. A built-in name is its own."""
    if ":" not in spec:
        return spec
    place, _, name = spec.rpartition(":")
    files = _files_of(_import(place))
    source = b"\0".join(file.read_bytes() for file in files) if files else place.encode()
    return f"{name}:{hashlib.sha256(source).hexdigest()[:16]}"


def _files_of(module: ModuleType) -> list[Path]:
    if not module.__file__:
        return []
    file = Path(module.__file__)
    home = file.parents[module.__name__.count(".") + hasattr(module, "__path__")]
    return [file, *own_imports(file, home)]


@contextmanager
def forgetting() -> Iterator[None]:
    """Unloads the user's code that was loaded inside, so that other files may then use the same names."""
    folders, modules = list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        # A library may have added a folder of its own.
        added = [entry for entry in sys.path if entry not in folders and not is_installed(Path(entry))]
        homes, new = set(map(os.path.abspath, added)), set(sys.modules) - modules
        own = {name for name in new - NOT_THE_USERS if "." not in name and _homes(name) & homes}
        for name in new:
            if name.partition(".")[0] in own:
                del sys.modules[name]
        sys.path[:] = [entry for entry in sys.path if entry not in added]


def _homes(name: str) -> set[str]:
    module = getattr(sys.modules[name], "__dict__", {})
    places = module.get("__path__") or filter(None, [module.get("__file__")])
    return {os.path.dirname(os.path.abspath(place)) for place in places}
