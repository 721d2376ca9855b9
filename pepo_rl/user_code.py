"""Loads a function that the user names as `file.py:name` or `module:name`."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pepo_rl.errors import UserError


def load_function(spec: str, key: str) -> Callable[..., Any]:
    """`key` is the setting that holds `spec`, for messages."""
    place, _, name = spec.rpartition(":")
    if not place or not name:
        raise UserError(f"{key} must be file.py:name or module:name, not {spec!r}")
    if place.endswith(".py") and not Path(place).expanduser().is_file():
        raise UserError(f"{key}: there is no file {place}")
    try:
        module = _import_file(place) if place.endswith(".py") else _import_module(place)
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: importing {place} failed with {type(error).__name__}: {error}") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{key}: {place} has no function named {name!r}")
    return function


def _import_module(name: str) -> ModuleType:
    _search_last(Path.cwd())
    return importlib.import_module(name)


def _import_file(place: str) -> ModuleType:
    path = Path(place).expanduser().resolve()
    # The name comes from the path, so that a user's math.py or random.py shadows nothing.
    name = "pepo_user_" + hashlib.sha256(bytes(path)).hexdigest()[:12]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        _search_last(path.parent)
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
    """Changes when the file that defines the function does. A built-in name is its own digest."""
    if ":" not in spec:
        return spec
    place, _, name = spec.rpartition(":")
    module = _import_file(place) if place.endswith(".py") else _import_module(place)
    source = Path(module.__file__).read_bytes() if module.__file__ else place.encode()
    return f"{name}:{hashlib.sha256(source).hexdigest()[:16]}"
