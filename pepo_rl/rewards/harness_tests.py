"""Runs inside the sandbox: a problem's pytest functions or its check function."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from pepo_rl.rewards.remote_calls import remote_function

_SCALARS = (type(None), bool, int, float, str, bytes)
_UNEQUAL = [(object(), object()), (-(10**9), 10**9), ("a", "b"), ([0], [1]), ((0,), (1,)), ({0: 0}, {1: 1})]


def run_tests(job: dict[str, Any], report: Callable[..., None]) -> None:
    """Reports the job's token, which no program is told, if every test passes, and else why not."""
    if missing := [name for name in job["imports"] if not importlib.util.find_spec(name)]:
        sys.exit(f"the tests import {', '.join(missing)}, which is not installed")
    if "peer" in job:
        sys.modules["solution"] = solution = ModuleType("solution")
        connection = Connection(job["peer"])
        vars(solution).update({name: remote_function(connection, name) for name in job["names"]})
    else:
        Path("solution.py").write_text(job["code"], errors="backslashreplace")
        sys.path.append(str(Path.cwd()))
    failure = _run_check(job, report) if job["entry_point"] else _run_pytest(job, report)
    report(" ".join(failure.split())[:200] if failure else job["token"])


def _run_check(job: dict[str, Any], report: Callable[..., None]) -> str | None:
    namespace: dict[str, Any] = {"__name__": "tests"}
    exec(job["stub"], namespace)  # it may define helpers that the tests use
    namespace[job["entry_point"]] = candidate = getattr(sys.modules["solution"], job["entry_point"])
    report()
    try:
        exec(job["source"], namespace)
        namespace["check"](candidate)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _run_pytest(job: dict[str, Any], report: Callable[..., None]) -> str | None:
    import pytest

    Path("test_solution.py").write_text(job["source"])
    Path("pytest.ini").write_text("")  # or pytest would look for settings in the folders above
    tally = _Tally(report)
    unused = ("cacheprovider", "doctest", "faulthandler", "junitxml", "pastebin", "stepwise")
    options = ["-x", "--assert=plain", "--tb=no", "--capture=sys", *(f"-pno:{name}" for name in unused)]
    status = pytest.main([*options, "test_solution.py"], plugins=[tally])
    if status or tally.awaited or not tally.passed:
        return tally.failure or "not every test ran"  # a program can call pytest.skip() or pytest.exit()
    return None


class _Tally:
    def __init__(self, report: Callable[..., None]) -> None:
        self._report = report
        self.awaited: set[str] = set()
        self.passed = False
        self.failure = ""

    def pytest_sessionstart(self) -> None:
        self._report()

    def pytest_collection_finish(self, session: Any) -> None:
        optional = ("skip", "skipif", "xfail")
        self.awaited = {
            test.nodeid for test in session.items if not any(map(test.get_closest_marker, optional))
        }

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" and report.passed:
            self.awaited.discard(report.nodeid)
            self.passed = True

    def pytest_exception_interact(self, node: Any, call: Any) -> None:
        error = call.excinfo.value.__cause__ or call.excinfo.value
        self.failure = f"{node.name}: {type(error).__name__}: {error}"


def honest(value: Any) -> Any:
    """Passes on a value that a test compares, unless it, or something in it, equals anything."""
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if type(item) in _SCALARS or id(item) in seen:
            continue
        seen[id(item)] = item
        if type(item) not in (list, tuple, set, frozenset, dict) and _equals_anything(item):
            raise AssertionError(f"a {type(item).__name__} claims to equal anything")
        if isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple | set | frozenset):
            pending += item
    return value


def _equals_anything(item: Any) -> bool:
    for one, other in _UNEQUAL:
        with contextlib.suppress(Exception):  # an honest __eq__ may well fail on a stranger
            if item == one and item == other:
                return True
    return False
