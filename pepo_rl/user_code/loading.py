"""Loads a function that the user names as `file.py:name` or `module:name`."""

import hashlib
import importlib
import importlib.util
import math
import os
import pickle
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from pepo_rl.errors import UserError
from pepo_rl.records import Logged
from pepo_rl.user_code.imports import NOT_THE_USERS, find_modules, is_imported_as, is_installed, own_imports

PICKLED = ".pickle"  # a function that was given as a value: the user's modules that it needs, then itself


def load_function(spec: str, key: str) -> Callable[..., Any]:
    """`key` is the setting that holds `spec`, for messages."""
    place, _, name = spec.rpartition(":")
    if not place or not name:
        raise UserError(f"{key} must be file.py:name or module:name, not {spec!r}")
    if place.endswith((".py", PICKLED)) and not Path(place).expanduser().is_file():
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
    if place.endswith(PICKLED):
        return _unpickle(Path(place).expanduser())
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


def _unpickle(path: Path) -> ModuleType:
    module = ModuleType(path.stem)
    with path.open("rb") as file:
        for home in pickle.load(file).values():
            _search_last(Path(home))
        vars(module).update(pickle.load(file))
    return module


def _search_last(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def source_digest(spec: str) -> str:
    """Changes with the function's file, or one of the user's that it imports. A built-in name is its own."""
    if ":" not in spec:
        return spec
    place, _, name = spec.rpartition(":")
    files = _files_of(module := _import(place))
    source = b"\0".join(file.read_bytes() for file in files) if files else place.encode()
    if place.endswith(PICKLED):  # its name holds a digest of the function, which its bytes would not repeat
        with Path(place).expanduser().open("rb") as file:
            files = [file for needed in pickle.load(file) for file in _files_of(_import(needed))]
        source = b"\0".join([module.__name__.encode(), *(file.read_bytes() for file in files)])
    return f"{name}:{hashlib.sha256(source).hexdigest()[:16]}"


def _files_of(module: ModuleType) -> list[Path]:
    if not getattr(module, "__file__", None):
        return []
    file = Path(str(module.__file__))
    home = file.parents[module.__name__.count(".") + hasattr(module, "__path__")]
    return [file, *own_imports(file, home)]


def finite_number(value: Any) -> float | None:
    """NumPy's and torch's scalars count. A string does not, though float() would read it."""
    try:
        return float(value) if not isinstance(value, str | bytes) and math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def split_logged(result: Any) -> tuple[Any, Mapping[str, Any]]:
    """A loss or a credit rule may return its values together with numbers to log."""
    paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    return result if paired else (result, {})


def logged_numbers(numbers: Iterable[tuple[str, Any]], owner: str) -> Logged:
    """An array counts as its mean. One that is not finite, such as the mean of nothing, is left out."""
    logged = []
    for name, value in numbers:
        value = value.detach().double() if hasattr(value, "detach") else value
        value = value.mean() if hasattr(value, "mean") else value
        if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
            raise UserError(f"{owner} returned {reprlib.repr(value)} to log as {name!r}, which is no number")
        logged.append((str(name), float(value)))
    return tuple((name, value) for name, value in logged if math.isfinite(value))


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
