"""Works out what a file of pytest functions needs from the program, and readies it to run."""

import ast
import builtins
import symtable
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pepo_rl.rewards.code.suites import TestFile, preview

_LIBRARIES = {"solution", "pytest", "numpy", "scipy"}  # another's objects would not cross to the tests
# These look at, or act on, the process in which they run.
_MODULES_OF_ONE_PROCESS = {"threading", "multiprocessing", "concurrent", "asyncio", "subprocess", "socket"}
_MODULES_OF_ONE_PROCESS |= {"inspect", "importlib", "runpy", "doctest", "pickle", "weakref", "tracemalloc"}
_MODULES_OF_ONE_PROCESS |= {"logging", "sqlite3", "tkinter"}
_NAMES_OF_ONE_PROCESS = {"environ", "setenv", "delenv", "chdir", "argv", "caplog", "assertLogs"}
_NAMES_OF_ONE_PROCESS |= {"warns", "recwarn", "assertWarns", "catch_warnings", "capfd"}
_FILE_NAMES = {"open", "tmp_path", "tmpdir", "tmp_path_factory", "tempfile", "pathlib", "os", "shutil"}
_PATCHERS = ("patch", "patch.object", "setattr")
# Tests often count on the program to import these. Taken from it, `math.isclose` could say anything.
_USUAL_MODULES = "math re random string itertools functools collections heapq json copy os sys numpy"
_OWN_IMPORTS = {name: f"import {name}" for name in _USUAL_MODULES.split()}
_OWN_IMPORTS |= {
    "np": "import numpy as np",
    "isclose": "from math import isclose",
    "approx": "from pytest import approx",
}
_HEADER = """
import pytest, solution as _solution
globals().update({{name: getattr(_solution, name) for name in {names} if hasattr(_solution, name)}})
"""


@dataclass(frozen=True)
class ReadyTests:
    """With what they need kept alike in the two sandboxes."""

    source: str
    imports: list[str]
    uses_files: bool = False
    patched: list[str] = field(default_factory=list)  # dotted names, outside the program
    seeds: list[str] = field(default_factory=list)


def isolation_fault(columns: Mapping[str, Any]) -> str | None:
    """Why this row's tests cannot judge a program that runs apart from them."""
    try:
        if isinstance(tests := preview(columns), TestFile):
            with warnings.catch_warnings(action="ignore"):  # Python's, about the tests' style
                prepare(tests)
    except (ValueError, SyntaxError, RecursionError) as error:
        return str(error) if isinstance(error, ValueError) else f"its tests are not Python: {error}"
    return None


def prepare(tests: TestFile) -> ReadyTests:
    """Raises ValueError for tests that any program would pass, or that would have to run beside it."""
    tree = ast.parse(tests.source)
    if tests.entry_point:
        return ReadyTests(tests.source, sorted(imported_modules(tree) - {"solution"}))
    # Some files carry their own copy of the function under test, which would let any response pass.
    copies = {name for node in tree.body if (name := getattr(node, "name", None)) in tests.declared}
    rest = ast.Module([node for node in tree.body if getattr(node, "name", None) not in copies], [])
    if _taken(rest, tests.declared) <= copies:
        tree = rest
    futures = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    own = [
        _OWN_IMPORTS[name] for name in _undefined(tree, ()) if name in _OWN_IMPORTS.keys() - tests.declared
    ]
    tree.body = [*ast.parse("\n".join(own)).body, *(node for node in tree.body if node not in futures)]
    if not (taken := _taken(tree, tests.declared)):
        raise ValueError("its tests use nothing of the program, so any response would pass")
    nodes, modules = list(ast.walk(tree)), imported_modules(tree)
    names = {getattr(node, key, None) for node in nodes for key in ("id", "attr", "arg")} | modules
    if need := _need_of_one_process(nodes, names, modules, taken):
        raise ValueError(f"its tests use {need}, so they cannot run apart from the program")
    seeds = ["random.seed", *["numpy.random.seed"] * ("numpy" in modules)] if "seed" in names else []
    patched = sorted(_patched(nodes) | ({"sys.stdin"} if "stdin" in names else set()))
    tree.body[:0] = [*futures, *ast.parse(_HEADER.format(names=_undefined(tree, tests.declared))).body]
    return ReadyTests(
        ast.unparse(tree), sorted(modules - {"solution"}), bool(names & _FILE_NAMES), patched, seeds
    )


def imported_modules(tree: ast.AST) -> set[str]:
    names = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


def _taken(tree: ast.Module, declared: tuple[str, ...]) -> set[str]:
    """The tests' names for what they get from the program."""
    replaced = {getattr(node, "name", None): node.lineno for node in tree.body}
    taken = set(_undefined(tree, declared))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            taken |= {alias.name for alias in node.names} & {"solution"}
        elif isinstance(node, ast.ImportFrom) and node.module == "solution":
            names = {alias.asname or alias.name for alias in node.names} - {"*"}
            taken |= {name for name in names if node not in tree.body or replaced.get(name, 0) < node.lineno}
    return taken


def _undefined(tree: ast.Module, declared: tuple[str, ...]) -> list[str]:
    """Only these come from the program: under a star import it could replace `sorted`, or a test."""

    def used(table: symtable.SymbolTable) -> Iterator[str]:
        yield from (
            name.get_name() for name in table.get_symbols() if name.is_global() and name.is_referenced()
        )
        for child in table.get_children():
            yield from used(child)

    module = symtable.symtable(ast.unparse(tree), "tests", "exec")
    defined = {name.get_name() for name in module.get_symbols() if name.is_local()}
    defined |= {"pytest", "__file__", *(set(dir(builtins)) - set(declared))}
    return sorted(set(used(module)) - defined)


def _need_of_one_process(nodes: list[ast.AST], names: set[Any], modules: set[str], taken: set[str]) -> str:
    """Decided from the tests alone, so that it holds for every response."""
    foreign = modules - sys.stdlib_module_names - _LIBRARIES
    if needs := foreign | (modules & _MODULES_OF_ONE_PROCESS) | (names & _NAMES_OF_ONE_PROCESS):
        return min(needs)
    for node in nodes:
        if isinstance(node, ast.AsyncFunctionDef):
            return "async functions"
        for base in map(ast.unparse, node.bases if isinstance(node, ast.ClassDef) else ()):
            if base.partition(".")[0] in taken:
                return f"a subclass of the program's {base}"
    return ""


def _patched(nodes: list[ast.AST]) -> set[str]:
    """What they may replace in libraries, by `patch`, by `monkeypatch` or by assignment."""
    imported = {}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            whole = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            imported[alias.asname or alias.name] = whole

    def spelt_out(target: str) -> str:
        first, dot, rest = target.partition(".")
        return imported[first] + dot + rest if first in imported else "solution"

    targets = set()
    for node in nodes:
        match node:
            case ast.Attribute(ctx=ast.Store()):
                targets.add(spelt_out(ast.unparse(node)))
            case ast.Call(func=function, args=args) if ast.unparse(function).endswith(_PATCHERS):
                match args:
                    case [ast.Constant(value=str(target)), *_]:
                        targets.add(target)
                    case [owner, ast.Constant(value=str(name)), *_]:
                        targets.add(spelt_out(f"{ast.unparse(owner)}.{name}"))
    # The program's own names are set through its handles, and what it prints is passed on.
    ours = ("solution", "test_solution", "__main__", "sys.stdout", "sys.stderr")
    return {target for target in targets if "." in target and not target.startswith(ours)}
