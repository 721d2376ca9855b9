"""Stand-ins for the objects and classes of the other sandbox, which forward what is done to them.

The program could answer any question with the answer that a test hopes for. So where a test holds one of its
objects against an expected value, the object is turned into data first, and the tests' side decides.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NoReturn, Protocol

_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OTHERS = "call len iter next reversed contains getitem setitem delitem bool int float index round hash"
_OTHERS += " neg pos abs invert enter exit eq lt le gt ge repr str format"
SPECIAL = {f"__{name}__" for name in _OTHERS.split()}
SPECIAL |= {f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r", "i")}
READABLE = ("__name__", "__qualname__", "__doc__", "__dict__")  # and no other name with two underscores

_DIFFERENCES = {
    f"__{name}__" for name in ("add", "radd", "sub", "rsub", "xor", "rxor", "lt", "le", "gt", "ge")
}
# Methods by which a test asks a string, a set or an array whether it is right.
JUDGING = {name for kind in (str, set, float) for name in dir(kind) if name.startswith("is")}
JUDGING |= {"startswith", "endswith", "all", "any", "equals", "difference", "symmetric_difference"}
_DATA = (int, float, str, bytes, list, tuple, dict, set, frozenset)
_UNEQUAL = [(None, True), (-(10**9), 10**9), ("a", "b"), ([0], [1]), ((0,), (1,))]


class Owner(Protocol):
    """The other sandbox."""

    is_program: bool
    constructed: dict[int, tuple["Handle", str]]  # by id: what tests made from a class, and from which values

    def ask(self, action: str, target: Any, /, *args: Any, **kwargs: Any) -> Any: ...


def _attribute(handle: Any, name: str) -> Any:
    if (name.startswith("__") and name not in READABLE) or (name in JUDGING and _is_result(handle)):
        raise AttributeError(name)
    return handle.__owner__.ask("getattr", handle, name)


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.__owner__.ask(name, self, *args, **kwargs)

    return method


class ClassHandle(type):
    __owner__: Owner
    __getattr__, __setattr__, __delattr__ = _attribute, _forwarded("setattr"), _forwarded("delattr")
    __call__, __iter__, __getitem__ = map(_forwarded, ("__call__", "__iter__", "__getitem__"))


class Handle:
    __owner__: Owner
    __getattr__, __setattr__, __delattr__ = _attribute, _forwarded("setattr"), _forwarded("delattr")
    __repr__, __str__, __copy__ = map(_forwarded, ("__repr__", "__str__", "copy"))

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return _attribute(self, "__dict__")

    def __deepcopy__(self, memo: object) -> Any:
        return self.__owner__.ask("deepcopy", self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an object of the other sandbox cannot be pickled")


def class_handle(owner: Owner, name: str, bases: list[type], special: Iterable[str]) -> type:
    """Its instances are handles too, unless they are exceptions, which are copied."""
    if raisable := tuple(base for base in bases if issubclass(base, BaseException)):
        return ClassHandle(name, raisable, {"__owner__": owner, "__str__": lambda self: self.__text__})
    methods: dict[str, Any] = {name: _guarded(name) for name in SPECIAL.intersection(special)}
    methods |= {"__owner__": owner, "__doc__": property(lambda self: _attribute(self, "__doc__"))}
    return ClassHandle(name, tuple(base for base in bases if issubclass(base, Handle)) or (Handle,), methods)


def _guarded(name: str) -> Callable[..., Any]:
    forward = _forwarded(name)

    def method(self: Handle, /, *args: Any, **kwargs: Any) -> Any:
        if not self.__owner__.is_program:
            return forward(self, *args, **kwargs)
        if name == "__eq__":
            return _equal(self, *args)
        if name == "__exit__":  # it must not swallow a test's failure
            _, error, trace = args
            staged = error and not trace.tb_next and not isinstance(error, AssertionError | TypeError)
            return forward(self, *args[:2], None) and staged
        if name == "__contains__" and _is_result(self):
            return args[0] in iter(self)  # type: ignore[call-overload]
        if name in _DIFFERENCES and _is_result(self) and not isinstance(args[0], Handle):
            return NotImplemented
        return forward(self, *args, **kwargs)

    return method


def _is_result(handle: Any) -> bool:
    """Whether the program chose to return it, perhaps where a test expects a number or a string."""
    return handle.__owner__.is_program and id(handle) not in handle.__owner__.constructed


def _equal(handle: Handle, other: Any) -> Any:
    ask = handle.__owner__.ask
    if isinstance(other, Handle):
        equal = ask("__eq__", handle, other)
        return equal if equal is NotImplemented else equal is True and not _equals_anything(handle, other)
    if type(other) in _DATA:
        with suppress(Exception):  # most objects have no such form
            data = ask("convert", handle, type(other))
            return type(data) in _DATA and data == other and ask("__eq__", handle, other) is True
    return NotImplemented


def _equals_anything(handle: Handle, other: Handle) -> bool:
    def equals_all(values: Iterable[Any]) -> bool:
        with suppress(Exception):  # an honest __eq__ may well fail on a stranger
            return all(handle.__owner__.ask("__eq__", handle, value) is True for value in values)
        return False

    made = handle.__owner__.constructed.values()
    alike = {arguments: own for own, arguments in made if type(own) is type(handle)}
    if len(alike) > 2 and (_is_result(handle) or _is_result(other)) and equals_all(alike.values()):
        return True
    return any(map(equals_all, _UNEQUAL))
