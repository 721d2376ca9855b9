"""Every key with its default and meaning, read from the schema."""

import ast
import inspect
import json
from collections.abc import Iterator
from dataclasses import is_dataclass
from itertools import pairwise
from typing import Any


def describe_keys(settings: Any, prefix: str = "") -> Iterator[str]:
    [definition] = ast.parse(inspect.getsource(type(settings))).body
    assert isinstance(definition, ast.ClassDef)
    meanings = {
        ast.unparse(field.target): ast.literal_eval(after.value)
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }
    for name, value in vars(settings).items():
        if is_dataclass(value):
            yield from describe_keys(value, f"{prefix}{name}.")
        else:
            shown = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            yield f"{prefix}{name}={shown}\n    {meanings[name]}"
