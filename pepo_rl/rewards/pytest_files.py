"""Works out what a file of pytest functions needs from the program, and readies it to run."""

import ast
import builtins
import symtable
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pepo_rl.rewards.suites import TestFile

# Tests that keep to these cannot tell that the program runs in another process.
_HARMLESS_MODULES = {"solution", "pytest", "math", "cmath", "string", "typing", "time", "random", "copy"}
_HARMLESS_MODULES |= {"collections", "decimal", "fractions", "datetime"}
_SHARES_STATE = {"seed", "fixture", "warns", "MonkeyPatch", "next", "callable", "hasattr", "getattr"}
_DATA_ATTRIBUTES = {
    name for kind in (str, list, dict, set, float, int) for name in dir(kind) if name[0] != "_"
}
_HEADER = """
import pytest, solution as _solution
from pepo_rl.rewards.harness_tests import honest as _honest
globals().update({{name: getattr(_solution, name) for name in {names} if hasattr(_solution, name)}})
"""


@dataclass(frozen=True)
class PytestFile:
    source: str
    names: list[str]  # taken from the program
    only_calls: bool  # it calls functions with data and looks at data, so it can run in a sandbox of its own


def isolation_fault(columns: Mapping[str, Any]) -> str | None:
    """Why this row's tests cannot judge a program that runs apart from them."""
    return None


def prepare(tests: TestFile) -> PytestFile:
    tree = ast.parse(tests.source)
    imports = [
        node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module == "solution"
    ]
    aliases = [alias for node in imports for alias in node.names if alias.name != "*"]
    # Some files carry their own copy of the function under test, which would let any response pass.
    copies = {name for node in tree.body if (name := getattr(node, "name", None)) in tests.declared}
    rest = ast.Module([node for node in tree.body if getattr(node, "name", None) not in copies], [])
    if _taken(rest, tests.declared) <= copies:
        tree = rest
    if not _taken(tree, tests.declared):
        raise ValueError("its tests use nothing of the program, so any response would pass")
    undefined = _undefined(tree, tests.declared)
    only_calls = _only_calls(tree, {*undefined, *(alias.asname or alias.name for alias in aliases)})
    futures = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    stars = [node for node in imports if node.names[0].name == "*"]
    body = [_CheckOperands().visit(node) for node in tree.body if node not in futures + stars]
    tree.body = [*futures, *ast.parse(_HEADER.format(names=undefined)).body, *body]
    return PytestFile(ast.unparse(tree), [*undefined, *(alias.name for alias in aliases)], only_calls)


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


def _only_calls(tree: ast.Module, from_program: set[str]) -> bool:
    """Decided from the tests alone, so that no program can choose to run beside them."""
    nodes = list(ast.walk(tree))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    helpers = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    libraries = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)} - from_program
    libraries = (libraries | {"pytest"}) - {"solution"}
    functions = {
        *dir(builtins),
        *helpers,
        *libraries,
        *(name for name in from_program if not name[0].isupper()),
    }

    def harmless(node: ast.AST) -> bool:
        match node:
            case ast.ClassDef(name=name, bases=bases):
                return name.startswith("Test") and not bases
            case ast.FunctionDef(name=name, args=args, decorator_list=decorators) if name.startswith("test"):
                given = " ".join(["self", *map(ast.unparse, decorators)])  # any other argument is a fixture
                return all(argument.arg in given for argument in args.args)
            case ast.Attribute(attr=name) | ast.Name(id=name) if name in _SHARES_STATE:
                return False
            case ast.Attribute(attr=name):
                return name in _DATA_ATTRIBUTES or ast.unparse(node).partition(".")[0] in libraries
            case ast.Name(id=name) if node in called:
                return name in functions
            case ast.Name(id=name):
                return name not in from_program | helpers | {"solution"}
            case ast.Call(func=ast.Name(id=name), args=args) if name in from_program:
                return not any(isinstance(argument, ast.GeneratorExp) for argument in args)
            case ast.Call(func=function):
                return isinstance(function, ast.Name | ast.Attribute)
            case ast.Lambda() | ast.AsyncFunctionDef():
                return False
        return True

    return imported_modules(tree) <= _HARMLESS_MODULES and all(map(harmless, nodes))


class _CheckOperands(ast.NodeTransformer):
    """Sends whatever a test compares through `honest`."""

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left, *node.comparators = map(_checked, [node.left, *node.comparators])
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr.startswith("assert"):  # unittest's
            node.args = [value if isinstance(value, ast.Starred) else _checked(value) for value in node.args]
        return node


def _checked(value: ast.expr) -> ast.expr:
    return ast.Call(ast.Name("_honest"), [value], [])
