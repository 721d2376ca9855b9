"""Finds the files of a user's own that a Python file imports, by reading them: nothing is run."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

# A checkout of the trainer may lie beside the user's file, and upgrading it changes no reward.
_NOT_THE_USERS = sys.stdlib_module_names | {"pepo_rl"}


def own_imports(file: Path, root: Path) -> list[Path]:
    """Direct and indirect ones, sorted. `root` is the folder that holds the file, or its top package."""
    installed = root.name in ("site-packages", "dist-packages")  # its neighbours are then libraries
    package = file.relative_to(root).parts[0]
    found, unread = {file}, [file]
    while unread:
        path = unread.pop()
        for parts in _imported(path, path.relative_to(root).parts[:-1]):
            if parts[0] in _NOT_THE_USERS or (installed and parts[0] != package):
                continue
            new = set(_files(root, parts)) - found
            found |= new
            unread += new
    return sorted(found - {file})


def _imported(path: Path, package: tuple[str, ...]) -> Iterator[list[str]]:
    """Each dotted name, in parts, that may be a module. Imports inside functions count."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # a compiled module, or a broken file that is not imported yet
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*base, *module, alias.name] for alias in node.names)


def _files(root: Path, parts: list[str]) -> Iterator[Path]:
    for end in range(1, len(parts) + 1):
        stem = root.joinpath(*parts[:end])
        yield from filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py")))
