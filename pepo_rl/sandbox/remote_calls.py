"""Lets tests in one sandbox use a program in another, and the program call back what tests have handed it."""

import copy
import enum
import itertools
import json
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Protocol

from pepo_rl.sandbox.crossing import Crossing, is_mock, is_open_to_the_program
from pepo_rl.sandbox.handles import READABLE, SPECIAL, Handle

# An object may keep a container that it was given, and a test may change one that it read from an object.
# The latest few small ones are therefore kept the same on both sides.
_MOST_WATCHED, _LONGEST_WATCHED = 8, 10_000  # containers; characters
_ACTIONS: dict[str, Callable[..., Any]] = {
    "getattr": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "convert": lambda target, kind: target.value if isinstance(target, enum.Enum) else kind(target),
    "take": lambda items, count, sent: (
        [*itertools.islice(items, count)] if sent is None else [items.send(sent)]
    ),
}


class Surroundings(Protocol):
    """What a program and its tests would have in common in one process, besides their objects."""

    def changes(self) -> Any: ...
    def adopt(self, changes: Any) -> None: ...


class Peer:
    """The other sandbox. The two take turns, so that only one of them ever runs."""

    def __init__(self, socket: int, surroundings: Surroundings, *, is_program: bool) -> None:
        self.is_program = is_program
        self.classes: list[Any] = []  # what the tests take for the program's classes
        self.constructed: dict[int, tuple[Handle, str]] = {}
        self._connection, self._surroundings = Connection(socket), surroundings
        self._crossing = Crossing(self)
        self._watched: dict[int, tuple[Any, str]] = {}  # by id: a container, and what the peer knows of it
        self._depth = 0
        sys.set_int_max_str_digits(0)

    def ask(self, action: str, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        sent = self._send(action, (target, args, *itertools.chain(*kwargs.items())))
        self._depth += 1
        try:
            result = self.listen()
        finally:
            self._depth -= 1
        if action == "__call__" and isinstance(result, Handle) and any(target is own for own in self.classes):
            self.constructed[id(result)] = result, json.dumps(sent)
        self._watch(action, [*args, *kwargs.values()], result, isinstance(result, Handle))
        return result

    def offer(self, value: Any) -> None:
        """Hands over a first object, and then does what is asked until the peer is gone."""
        self._send("return", value)
        self.listen()

    def listen(self) -> Any:
        """What the peer returns or raises, once it has no more to ask."""
        while True:
            action, body = self._receive()
            if action == "return":
                return body
            if action == "raise":
                raise body
            self._answer(action, *body)

    def _answer(self, action: str, target: Any, args: tuple[Any, ...], *named: Any) -> None:
        kwargs = dict(zip(named[::2], named[1::2], strict=True))
        given = [
            value
            for value in (*args, *kwargs.values())
            if isinstance(value, tuple) or self._crossing.is_shared(value)
        ]
        before = list(map(self._text, given))
        self._depth += 1
        try:
            result = self._do(action, target, args, kwargs)
            changed = [own for own, text in zip(given, before, strict=True) if self._text(own) != text]
            self._send("return", result, changed)
            self._depth -= 1
            self._watch(action, given, result, self._crossing.is_lent(result))
        except BaseException as error:
            self._depth -= 1
            self._send("raise", error, given)

    def _do(self, action: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_program and not (self._crossing.is_lent(target) and _is_allowed(action, target, args)):
            raise AttributeError(f"the program may not use {args[0] if args else action} of this object")
        if action == "getattr" and args == ("__dict__",):
            is_shown = not self.is_program or _is_allowed("getattr", target, ("_any_attribute",))
            return dict(vars(target)) if is_shown else {}
        if action not in SPECIAL:
            return _ACTIONS[action](target, *args)
        if not isinstance(target, type):
            return getattr(target, action)(*args, **kwargs)
        result = getattr(type(target), action)(target, *args, **kwargs)
        is_programs = type(result) is target and target.__module__ == "solution"
        if is_programs and not isinstance(result, BaseException):
            self._crossing.lend(result)  # a stack that is built on a list has methods of its own
        return result

    def _send(self, action: str, body: Any, changed: list[Any] | None = None) -> Any:
        watched = [own for own, known in self._watched.values() if self._text(own) != known]
        seen: set[str] = set()
        parts = (self._surroundings.changes(), (*watched, *(changed or ())), body)
        written = [self._crossing.write(part, seen) for part in parts]
        message = json.dumps([action, *written], ensure_ascii=False).encode(errors="surrogatepass")
        try:
            self._connection.send_bytes(message)
        except OSError:
            os._exit(1)
        return written[-1]

    def _receive(self) -> tuple[str, Any]:
        try:
            action, *written = json.loads(self._connection.recv_bytes().decode(errors="surrogatepass"))
            changes, _, body = map(self._crossing.read, written)
            self._surroundings.adopt(changes)
        except BaseException:
            os._exit(1)  # a test that expects an exception must not take the program's death for one
        self._watched = {key: (own, self._text(own)) for key, (own, _) in self._watched.items()}
        return action, body

    def _watch(self, action: str, arguments: list[Any], result: Any, made_object: bool) -> None:
        held = [result] if action == "getattr" else arguments if made_object or action == "setattr" else []
        for own in filter(self._crossing.is_shared, held):
            self._watched.pop(id(own), None)
            self._watched[id(own)] = own, self._text(own)
        small = [pair for pair in self._watched.items() if len(pair[1][1]) <= _LONGEST_WATCHED]
        self._watched = dict(small[-_MOST_WATCHED:])
        if not self._depth:
            self._crossing.write(tuple(own for own, _ in self._watched.values()), kept := set[str]())
            self._crossing.share_only(kept)

    def _text(self, value: Any) -> str:
        return json.dumps(self._crossing.write(value, set()))


def _is_allowed(action: str, target: Any, args: tuple[Any, ...]) -> bool:
    """What the program may do to an object of the tests: use it, but not look behind it or rewrite it."""
    if action not in ("getattr", "setattr", "delattr"):
        return action != "convert"
    if (name := args[0]).startswith("__"):
        return action == "getattr" and name in READABLE
    if is_mock(target):
        return not name.startswith("_") and not hasattr(type(target), name)
    rewrites = action != "getattr" and (
        isinstance(target, type) or callable(getattr(type(target), name, None))
    )
    return is_open_to_the_program(target) and not rewrites and not hasattr(target, "assertEqual")
