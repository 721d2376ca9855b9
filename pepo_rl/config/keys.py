"""What a key's declaration says of it, as in `Annotated[int, at_least(1), Role.NEUTRAL]`."""

import builtins
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum, auto
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

from pepo_rl.errors import UserError

T = TypeVar("T")


class Role(Enum):
    """A section's roles hold for each of its keys."""

    NEUTRAL = auto()  # changes no result: it may change at a resume, and runs that differ in it are alike
    TRAINING = auto()  # means nothing to an evaluation
    SCORING = auto()  # does, although its section is for training
    METHOD = auto()  # is implied by `method=`
    MACHINE = auto()  # suits the machine that trained, so an evaluation of the run does not take it over
    PATH = auto()  # may name files, which are also sought beside the file of settings
    FUNCTION = auto()  # may be a function in `pepo_launch.train`
    ROWS = auto()  # may be a list of rows there
    PROSE = auto()  # free text, in which a comma is a comma
    INTERNAL = auto()  # no user sets it


class Bound(NamedTuple):
    wording: str
    holds: Callable[[Any], bool]


class Input(NamedTuple):
    """The key names files, whose fingerprint in run.json has this name."""

    name: str
    follows: tuple[str, ...] = ()  # how the other keys begin that change it, though the files are the same


class Custom(NamedTuple):
    """The key means nothing unless `chooser` is custom. The first such key is the function."""

    chooser: str


def at_least(least: float) -> Bound:
    return Bound(f"at least {least:g}" if least else "0 or more", lambda value: value >= least)


def at_most(most: int) -> Bound:
    return Bound(f"at most {most:,}", lambda value: value <= most)


def above(least: float) -> Bound:
    return Bound(f"above {least:g}", lambda value: value > least)


def between(least: float, most: float) -> Bound:
    return Bound(f"from {least:,} to {most:,}", lambda value: least <= value <= most)


def one_of(*choices: Any) -> Bound:
    return Bound(f"one of {', '.join(map(str, choices))}", lambda value: value in choices)


FINITE = Bound("a finite number", math.isfinite)
SHARE = Bound("above 0 and at most 1", lambda value: 0 < value <= 1)


@dataclass(frozen=True)
class Key:
    name: str  # dotted
    type: Any
    value: Any
    marks: tuple[Any, ...]

    def has(self, role: Role) -> bool:
        return role in self.marks

    def marked(self, kind: builtins.type[T]) -> list[T]:
        return [mark for mark in self.marks if isinstance(mark, kind)]


def keys_in(section: Any, prefix: str = "", roles: tuple[Any, ...] = ()) -> Iterator[Key]:
    """Its keys with their values, and before a section's keys the section itself."""
    for field in fields(section):
        kind, *marks = get_args(field.type) if get_origin(field.type) is Annotated else (field.type,)
        yield (key := Key(prefix + field.name, kind, getattr(section, field.name), (*roles, *marks)))
        if is_dataclass(kind):
            yield from keys_in(key.value, f"{key.name}.", key.marks)


def check_bounds(section: Any, prefix: str = "") -> None:
    for key in keys_in(section, prefix):
        is_huge = isinstance(key.value, int | float) and not abs(key.value) < 1e300
        for wording, holds in key.marked(Bound) if key.value is not None else ():
            if is_huge or not holds(key.value):
                raise UserError(f"{key.name} must be {wording}, not {key.value!r}")
