import os
from pkgutil import resolve_name
from typing import Any


def call(function: str, arguments: tuple[Any, ...]) -> Any:
    """Runs one measure, in a process of its own."""
    os.dup2(2, 1)  # standard output is for the results
    return resolve_name(f"benchmarks.{function}")(*arguments)
