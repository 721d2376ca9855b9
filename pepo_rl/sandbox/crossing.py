"""Writes Python's values as JSON for the other sandbox, and reads them back. Reading only ever builds data.

Data is copied, and a container keeps its identity while it is shared. Any other object stays where it is,
and the other side gets a handle.
"""

import base64
import collections
import datetime
import enum
import importlib
import io
import itertools
import pickle
import sys
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, ValuesView
from contextlib import suppress
from functools import cache, partial
from types import GeneratorType, ModuleType, SimpleNamespace
from typing import Any

from pepo_rl.sandbox.handles import JUDGING, SPECIAL, Handle, Owner, class_handle

TESTS = "test_solution"  # their module

_SCALARS = {type(None), bool, int, float, str}
_PLAIN: tuple[Any, ...] = (int, float, str, bytes, tuple, frozenset, list, dict, set)
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, bytearray)} | {
    name: getattr(collections, name) for name in ("deque", "Counter", "OrderedDict", "defaultdict")
}
_WRITTEN_OUT = {"complex": "builtins", "Decimal": "decimal", "Fraction": "fractions", "UUID": "uuid"}
_WRITTEN_OUT |= {"PosixPath": "pathlib", "IPv4Address": "ipaddress"}
_DATES = (datetime.datetime, datetime.date, datetime.time)
_namedtuple: Callable[..., Any] = cache(collections.namedtuple)
_BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (range, slice, datetime.timedelta)},
    **{kind.__name__: kind.fromisoformat for kind in _DATES},
    "bytes": base64.b64decode,
    "tuple": lambda *items: items,
    "frozenset": lambda *items: frozenset(items),
    "namedtuple": lambda name, fields, items: _namedtuple(
        name, tuple("" if own in JUDGING else own for own in fields), rename=True
    )(*items),
    "written": lambda name, text: getattr(importlib.import_module(_WRITTEN_OUT[name]), name)(text),
    "keys": lambda *keys: dict.fromkeys(keys).keys(),
    "values": lambda *values: dict(enumerate(values)).values(),
    "items": lambda *pairs: dict(pairs).items(),
    "same": lambda value: value,
    "not implemented": lambda: NotImplemented,
}


class Crossing:
    """One side's record of what has crossed. A key names the same thing on both sides."""

    def __init__(self, owner: Owner) -> None:
        self._owner, self._side = owner, "tests" if owner.is_program else "program"
        self._count = itertools.count()
        self._objects: dict[str, Any] = {}
        self._keys: dict[int, tuple[str, Any]] = {}  # by id, which holding the object keeps unique
        self._containers: dict[str, Any] = {}
        self._container_keys: dict[int, str] = {}
        self._class: Callable[[type], list[Any]] = cache(self._written_class)

    def lend(self, value: Any) -> str:
        """From now on the other side gets a handle to it, even if it could be copied."""
        if id(value) not in self._keys:
            self._keep(f"{self._side}{next(self._count)}", value)
        return self._keys[id(value)][0]

    def is_lent(self, value: Any) -> bool:
        return id(value) in self._keys and self._keys[id(value)][0].startswith(self._side)

    def is_shared(self, value: Any) -> bool:
        return id(value) in self._container_keys

    def share_only(self, keys: set[str]) -> None:
        self._containers = {key: self._containers[key] for key in keys}
        self._container_keys = {id(value): key for key, value in self._containers.items()}

    def write(self, value: Any, seen: set[str]) -> Any:
        """`seen` gathers the keys of the containers."""
        if type(value) in _SCALARS:
            return value
        if id(value) in self._keys and not self.is_lent(value):
            return ["known", self._keys[id(value)][0]]
        if isinstance(value, type) and (is_own(value) or self._side == "program"):
            return self._class(value)
        if id(value) not in self._keys and not isinstance(value, enum.Enum):
            if isinstance(value, tuple(_CONTAINERS.values())) or _is_numpys(value):
                return self._written_container(value, seen)
            if isinstance(value, BaseException):
                state = (value.args, dict(vars(value)), str(value))
                return ["exception", self._class(type(value)), *self._written(state, seen)]
            if self._side == "tests" and (pickled := _pickled(value)):
                return ["pickled", pickled]
            if parts := _taken_apart(value):
                return self._written(parts, seen)
        if isinstance(value, GeneratorType) or _is_plain_iterator(value):
            return ["iterator", self.lend(value)]
        return ["handle", self.lend(value), self._class(type(value))]

    def read(self, written: Any) -> Any:
        if type(written) in _SCALARS:
            return written
        match written:
            case ["known" | "handle" | "iterator" | "class", key, *_] if key in self._objects:
                return self._objects[key]
            case ["shared", key]:
                return self._containers[key]
            case ["container", key, name, detail, items]:
                return self._read_container(key, name, self.read(detail), items)
            case ["handle", key, kind] if issubclass(kind := self.read(kind), Handle):
                return self._keep(key, object.__new__(kind))
            case ["iterator", key]:
                return self._keep(key, self._items(key))
            case ["class", key, module, name, bases, special]:
                return _library_class(module, name) or self._keep(
                    key, class_handle(self._owner, name, self._read(bases), special)
                )
            case ["exception", *parts]:
                return _exception(*self._read(parts))
            case ["pickled", text] if self._side == "program":
                return pickle.loads(base64.b64decode(text))
        return _BUILDERS[written[0]](*self._read(written[1:]))

    def _keep(self, key: str, value: Any) -> Any:
        self._objects[key], self._keys[id(value)] = value, (key, value)
        return value

    def _written(self, values: Iterable[Any], seen: set[str]) -> list[Any]:
        return [value if type(value) in _SCALARS else self.write(value, seen) for value in values]

    def _read(self, values: list[Any]) -> list[Any]:
        return [value if type(value) in _SCALARS else self.read(value) for value in values]

    def _written_class(self, kind: type) -> list[Any]:
        if id(kind) in self._keys and not self.is_lent(kind):
            return ["known", self._keys[id(kind)][0]]
        # A library's class is only described to the program: that of a file would open the tests for it.
        key = self.lend(kind if is_own(kind) or self._side == "program" else object())
        defined = {name: own for base in kind.__mro__[-2::-1] for name, own in vars(base).items()}
        special = [name for name in SPECIAL if defined.get(name) is not None]
        bases = [self._class(base) for base in kind.__bases__ if base is not object]
        return ["class", key, str(kind.__module__), kind.__name__, bases, special]

    def _written_container(self, value: Any, seen: set[str]) -> list[Any]:
        key = self._container_keys.get(id(value)) or self._share(f"{self._side}{next(self._count)}", value)
        if key in seen:
            return ["shared", key]
        seen.add(key)
        detail: Any
        if _is_numpys(value):
            name, detail, items = "array", (value.shape, value.dtype.str), [*value.reshape(-1).tolist()]
            items = items[0] if len(items) != value.size else items  # a matrix has no flat form
        else:
            name = next(own.__name__ for own in type(value).__mro__ if own in _CONTAINERS.values())
            detail = value.default_factory if name == "defaultdict" else getattr(value, "maxlen", None)
            items = [*value.keys(), *value.values()] if isinstance(value, dict) else value
        return ["container", key, name, self.write(detail, seen), self._written(items, seen)]

    def _read_container(self, key: str, name: str, detail: Any, written: list[Any]) -> Any:
        if key not in self._containers:
            self._share(key, _empty(name, detail))
        ours = self._containers[key]
        items = self._read(written)
        if _is_numpys(ours):
            ours.flat = items
            return ours
        ours.clear()
        if isinstance(ours, dict):
            ours.update(dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True)))
        else:
            (ours.update if isinstance(ours, set) else ours.extend)(items)
        return ours

    def _share(self, key: str, value: Any) -> str:
        self._containers[key], self._container_keys[id(value)] = value, key
        return key

    def _items(self, key: str) -> Iterator[Any]:
        """It may be endless. Past the first few, items come in batches."""
        sent = None
        for count in itertools.count():
            if not (items := self._owner.ask("take", self._objects[key], 1 if count < 100 else 100, sent)):
                return
            for item in items:
                sent = yield item


def is_own(value: Any) -> bool:
    """Whether the tests define this class, or this object's."""
    return (value if isinstance(value, type) else type(value)).__module__ == TESTS


def is_mock(value: Any) -> bool:
    return any(kind.__module__ == "unittest.mock" and "Mock" in kind.__name__ for kind in type(value).__mro__)


def is_open_to_the_program(value: Any) -> bool:
    """Other objects of the tests' side could lead it to their frames and modules."""
    return is_own(value) or is_mock(value) or isinstance(value, io.IOBase | SimpleNamespace)


def _pickled(value: Any) -> str | None:
    """A library's object, for the program: nothing that it unpickles can reach the tests."""
    if isinstance(value, (*_PLAIN, Iterator)) or value is NotImplemented or is_open_to_the_program(value):
        return None
    if isinstance(value, partial) or not isinstance(getattr(value, "__self__", None), ModuleType | None):
        return None  # such as `found.append`, which must change the tests' own list
    with suppress(Exception):  # each kind of object refuses in its own way
        if TESTS.encode() not in (pickled := pickle.dumps(value)):
            return base64.b64encode(pickled).decode()
    return None


def _taken_apart(value: Any) -> tuple[Any, ...] | None:
    kind = type(value)
    if _WRITTEN_OUT.get(kind.__name__) == kind.__module__.partition(".")[0]:
        return "written", kind.__name__, str(value)
    if kind in _DATES:
        return kind.__name__, str(value)
    if _is_numpys(value, "generic"):
        return "same", value.item()
    match value:
        case range() | slice():
            return kind.__name__, value.start, value.stop, value.step
        case datetime.timedelta():
            return "timedelta", value.days, value.seconds, value.microseconds
        case bytes():
            return "bytes", base64.b64encode(value).decode()
        case tuple(_fields=fields):  # type: ignore[misc]
            return "namedtuple", kind.__name__, fields, tuple(value)
        case tuple() | frozenset():
            return "tuple" if isinstance(value, tuple) else "frozenset", *value
        case KeysView() | ValuesView() | ItemsView():
            views = {"keys": KeysView, "values": ValuesView, "items": ItemsView}
            return next(name for name, view in views.items() if isinstance(value, view)), *value
    if value is NotImplemented:
        return ("not implemented",)
    return next((("same", plain(value)) for plain in (int, float, str) if isinstance(value, plain)), None)


def _is_numpys(value: Any, kind: str = "ndarray") -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), kind, ()))


def _is_plain_iterator(value: Any) -> bool:
    return type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator)


def _empty(name: str, detail: Any) -> Any:
    if name == "array":
        return importlib.import_module("numpy").zeros(*detail)
    arguments = {"deque": ((), detail), "defaultdict": (detail,)}
    return _CONTAINERS[name](*arguments.get(name, ()))


def _library_class(module: str, name: str) -> type | None:
    """One that both sides have: a type of data, or an exception."""
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not isinstance(kind, type) or is_own(kind):
        return None
    return kind if kind in (*_PLAIN, *_SCALARS) or issubclass(kind, BaseException) else None


def _exception(kind: Any, args: tuple[Any, ...], attributes: dict[str, Any], text: str) -> BaseException:
    if not issubclass(kind, BaseException):
        raise TypeError("it is no exception")
    error = kind(*args) if kind.__module__ == "builtins" and type(kind) is type else kind.__new__(kind, *args)
    error.args = args
    vars(error).update({name: attributes[name] for name in attributes.keys() - JUDGING}, __text__=text)
    return error
