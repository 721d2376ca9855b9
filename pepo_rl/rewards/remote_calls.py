"""Lets tests in one sandbox call a program in another. Only data comes back, so no result can lie."""

import builtins
import collections
import contextlib
import datetime
import importlib
import io
import os
import pickle
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from decimal import Decimal
from fractions import Fraction
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

_PLAIN: tuple[Any, ...] = (int, float, str, bytes, list, tuple, dict, set, frozenset)
_WRITTEN_OUT = (complex, Decimal, Fraction)
_DATES = (datetime.datetime, datetime.date, datetime.time)
_kept: dict[int, Any] = {}  # in the program's process: the objects that tests hold handles to


class _Handle:
    """Stands for an object that is not data. Tests can hand it back, and it equals only itself."""

    def __init__(self, key: int, truth: bool) -> None:
        self.key, self.truth = int(key), bool(truth)

    def __bool__(self) -> bool:
        return self.truth

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Handle) and self.key == other.key

    def __hash__(self) -> int:
        return self.key

    def __reduce__(self) -> tuple[Any, ...]:
        return _recall, (self.key,)


def _recall(key: int) -> Any:
    return _kept[key]


_BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (*_PLAIN, *_WRITTEN_OUT, range, datetime.timedelta)},
    **{kind.__name__: kind for kind in (collections.deque, collections.Counter, collections.OrderedDict)},
    **{kind.__name__: kind.fromisoformat for kind in _DATES},
    "iterator": iter,
    "keys": lambda keys: dict.fromkeys(keys).keys(),
    "items": lambda pairs: dict(pairs).items(),
    "defaultdict": lambda kind, items: collections.defaultdict(_BUILDERS[kind], items),
    "array": lambda items, shape: importlib.import_module("numpy").array(items).reshape(shape),
    "scalar": lambda item: item,
    "handle": _Handle,
}


def _build(kind: str, *parts: Any) -> Any:
    return _BUILDERS[kind](*parts)


def _take_apart(value: Any) -> tuple[Any, ...]:
    name = type(value).__name__
    if type(value) in _WRITTEN_OUT or type(value) in _DATES:
        return name, str(value)
    if type(value) in (collections.Counter, collections.OrderedDict):
        return name, dict(value)
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return ("array", value.tolist(), value.shape) if value.shape else ("scalar", value.item())
    match value:
        case range():
            return "range", value.start, value.stop, value.step
        case datetime.timedelta():
            return "timedelta", value.days, value.seconds, value.microseconds
        case collections.deque():
            return "deque", list(value)
        case collections.defaultdict(default_factory=type() as factory) if factory in _PLAIN:
            return "defaultdict", factory.__name__, dict(value)
        case KeysView():
            return "keys", list(value)
        case ItemsView():
            return "items", list(value)
        case Iterator() | ValuesView():
            return "iterator", list(value)
    for kind in _PLAIN:
        if isinstance(value, kind):
            return kind.__name__, kind(value)
    _kept[id(value)] = value
    return "handle", id(value), bool(value)


class _DataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:  # pickle does not ask about exact built-in types
        return NotImplemented if value is _build else (_build, _take_apart(value))


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Whatever a pickle names, it gets a throwaway function that can only build data.
        return lambda *parts: _build(*parts)


def serve(solution: ModuleType, peer: int) -> None:
    """The program's side."""
    connection = Connection(peer)
    with contextlib.suppress(EOFError):
        while True:
            name, args, kwargs = connection.recv()
            function, arguments, reply = getattr(solution, name), [*args, *kwargs.values()], io.BytesIO()
            try:
                result = function(*args, **kwargs)
                changeable = [value if _is_changeable(value) else None for value in arguments]
                _DataPickler(reply, 5).dump((None, result, changeable))
            except Exception as error:
                kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                reply = io.BytesIO(pickle.dumps((kind.__name__, str(error), [])))
            connection.send_bytes(reply.getvalue())


def remote_function(connection: Connection, name: str) -> Callable[..., Any]:
    """The tests' side."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            connection.send((name, args, kwargs))
            raised, result, changed = _DataUnpickler(io.BytesIO(connection.recv_bytes())).load()
        except Exception:
            os._exit(1)  # a test that expects an exception must not take the program's death for one
        if raised:
            kind = getattr(builtins, raised)
            raise kind.__new__(kind, str(result)) if issubclass(kind, Exception) else SystemExit(1)
        for ours, theirs in zip([*args, *kwargs.values()], changed, strict=True):
            if _is_changeable(ours):
                _overwrite(ours, theirs)
                result = ours if result is theirs else result
        return result

    return call


def _is_changeable(value: Any) -> bool:
    return isinstance(value, list | dict | set | bytearray | collections.deque)


def _overwrite(ours: Any, theirs: Any) -> None:
    """Tests of a function that works in place look at its argument afterwards."""
    ours.clear()
    (ours.update if isinstance(ours, dict | set) else ours.extend)(theirs)
