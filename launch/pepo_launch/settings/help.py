"""Every key with its default and meaning, read from the schema and configs/. Help cannot wait for Hydra."""

import ast
import difflib
import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import yaml

from pepo_launch.settings.config_files import option_text, options
from pepo_rl.config.diff import flatten
from pepo_rl.config.schema import KEYS, SECTIONS, Config, open_key
from pepo_rl.errors import UserError

DEFAULT_RECIPES = ("general", "quickstart")


@dataclass(frozen=True)
class KeyHelp:
    name: str
    default: str  # as it would be typed
    meaning: str
    recipes: Mapping[str, str] = field(default_factory=dict)  # the default recipes' values, where they differ
    options: Mapping[str, str] = field(default_factory=dict)  # each with its meaning

    def __str__(self) -> str:
        first = "  ".join([f"{self.name}={self.default}", *(f"({n}: {v})" for n, v in self.recipes.items())])
        options = [f"  {name:21}{meaning}" for name, meaning in self.options.items()]
        return "\n    ".join([first, self.meaning, *options])


def all_keys() -> list[KeyHelp]:
    recipes = {name: flatten(yaml.safe_load(option_text("recipe", name))) for name in DEFAULT_RECIPES}
    sweep = KeyHelp("sweep", "NAME", "With -m: a named set of runs.", options=options("sweep"))
    return [sweep, *_keys(Config(), "", recipes)]


def look_up(words: Sequence[str]) -> list[KeyHelp]:
    """For each word, the key of that name, or else the keys that mention a word starting with it."""
    keys, wanted = all_keys(), set()
    names = [key.name for key in keys]
    for word in words:
        word = word.partition("=")[0].lstrip("+")
        word = open_key(word) or word
        start = re.compile(rf"(?<![a-z]){re.escape(word)}", re.IGNORECASE)
        found = [word] if word in names else [key.name for key in keys if start.search(_text(key))]
        if not found:
            hint = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(word, names, 1))
            raise UserError(f"no key matches {word!r}{hint or '; `pepo train --help` lists them all'}")
        wanted.update(found)
    return [key for key in keys if key.name in wanted]


def _text(key: KeyHelp) -> str:
    return " ".join([key.name, key.meaning, *key.options])


def _keys(settings: Any, prefix: str, recipes: Mapping[str, Mapping[str, Any]]) -> Iterator[KeyHelp]:
    [definition] = ast.parse(inspect.getsource(type(settings))).body
    assert isinstance(definition, ast.ClassDef)
    meanings = {
        ast.unparse(line.target): ast.literal_eval(after.value)
        for line, after in pairwise(definition.body)
        if isinstance(line, ast.AnnAssign) and isinstance(after, ast.Expr)
    }
    for last, value in vars(settings).items():
        name = prefix + last
        if name in SECTIONS:
            yield from _keys(value, f"{name}.", recipes)
        elif name in KEYS:
            changed = {
                own: _typed(keys[name]) for own, keys in recipes.items() if keys.get(name, value) != value
            }
            changed = {} if name == "recipe" else changed
            choices = (
                options(name.removesuffix(".name")) if name in ("recipe", "method", "credit.name") else {}
            )
            yield KeyHelp(name, _typed(value), meanings[last], changed, choices)


def _typed(value: Any) -> str:
    if choice := re.fullmatch(r"\$\{pepo.if:\$\{(.*)\},(.*),(.*)\}", str(value)):
        return f"{float(choice[3])}, or {float(choice[2])} with {choice[1]}"
    return value if value and isinstance(value, str) else json.dumps(value, separators=(",", ":"))
