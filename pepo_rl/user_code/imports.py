"""Finds the files of a user's own that a Python file imports, by reading them: nothing is run."""

import ast
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from pepo_rl.errors import UserError

# A checkout of the trainer may lie beside the user's file, and upgrading it changes no reward.
NOT_THE_USERS = sys.stdlib_module_names | {"pepo_rl"}


def own_imports(file: Path, home: Path) -> list[Path]:
    """Those in `home` or its package, direct and indirect, sorted. They are sought in `home` first."""
    root = outside_packages(home)
    scope = root / file.relative_to(root).parts[0] if is_installed(root) else root

    def is_own(path: Path) -> bool:
        inside = path.is_relative_to(scope) or path.resolve().is_relative_to(scope)
        return inside and is_installed(path) == is_installed(scope)

    folders = [home, *sorted(_search_path(), key=lambda folder: not is_own(folder)), root]
    found, unread = {file.resolve()}, [file]
    while unread:
        importer = unread.pop()
        for level, name in _imported(importer):
            for module, path in find_modules(name, importer.parents[level - 1 : level] if level else folders):
                if not is_own(path) or not (level or is_imported_as(module, path)):
                    break
                if path.resolve() not in found:
                    found.add(path.resolve())
                    unread.append(path)
    return sorted(found - {file.resolve()})


def outside_packages(folder: Path) -> Path:
    """The folder itself, or the one that holds the outermost package round it."""
    return next((own for own in (folder, *folder.parents) if not (own / "__init__.py").is_file()), folder)


def package_needed(file: Path) -> Path | None:
    """The outermost folder that the file's relative imports reach. Packages further out are not run."""
    importers = [file, *own_imports(file, file.parent)]
    reached = {own.parents[:level][-1] for own in importers for level, _ in _imported(own) if level}
    if not (package := min(reached & set(file.parents), default=None)):
        return None
    others = (package_needed(init) for init in package_files(file, package.parent) if init != file)
    return min([package, *filter(None, others)])


def package_files(file: Path, home: Path) -> list[Path]:
    """The `__init__.py` of each package between `home` and the file."""
    files = (folder / "__init__.py" for folder in file.parents if home in folder.parents)
    return list(filter(os.path.isfile, files))


def find_modules(name: str, folders: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """The name and the file of each package and module that importing `name` from these folders would run."""
    parts = name.split(".")
    for count, part in enumerate(parts, 1):
        files = (folder / form for folder in folders for form in (f"{part}/__init__.py", f"{part}.py"))
        if file := next(filter(os.path.isfile, files), None):
            yield ".".join(parts[:count]), file
            folders = [file.parent] if file.name == "__init__.py" else []
        else:
            folders = [folder / part for folder in folders]


def is_imported_as(module: str, file: Path) -> bool:
    """False where a library has the name. Another file of the user's is refused: a process has only one."""
    if module.partition(".")[0] in NOT_THE_USERS:
        return False
    loaded = getattr(sys.modules.get(module), "__file__", None)
    actual = Path(loaded or dict(find_modules(module, _search_path())).get(module, file))
    if actual.resolve() == file.resolve() or actual.parent.resolve() == file.parent.resolve():  # or compiled
        return True
    if is_installed(actual):
        return False
    raise UserError(f"`import {module}` would load {actual} in place of {file}; rename one of them")


def _imported(path: Path) -> Iterator[tuple[int, str]]:
    """Each name that may be a module, after its count of leading dots. Imports inside functions count."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # compiled or broken; importing it will say if that matters
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)


def _search_path() -> list[Path]:
    return [Path(os.path.abspath(folder)) for folder in sys.path]


def is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts))
