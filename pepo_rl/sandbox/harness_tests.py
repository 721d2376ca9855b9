"""Runs inside a sandbox that holds no program: a problem's pytest functions or its check function."""

import importlib.util
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pepo_rl.sandbox.crossing import TESTS
from pepo_rl.sandbox.remote_calls import Peer
from pepo_rl.sandbox.surroundings import PRIVATE, OfTheTests

MORE_TIME = "more time"
# Each use of the program costs time that is none of its own, so the time limit is renewed after so many.
_USES, _MOST_RENEWALS = 10_000, 30


def run_tests(job: dict[str, Any], report: Callable[..., None]) -> None:
    """Reports the job's token, which no program is told, if every test passes, and else why not."""
    if missing := [name for name in job["imports"] if not importlib.util.find_spec(name)]:
        sys.exit(f"the tests import {', '.join(missing)}, which is not installed")
    uses = itertools.count(1)

    class Program(Peer):
        def ask(self, action: str, /, *args: Any, **kwargs: Any) -> Any:
            count = 1 if action == "take" else next(uses)  # an endless generator earns no time
            if count % _USES == 0 and count <= _USES * _MOST_RENEWALS:
                report(MORE_TIME)
            try:
                return super().ask(action, *args, **kwargs)
            except StopIteration as error:  # under map() it would end the tests' loop, and so pass
                if action == "__call__" and "StopIteration" not in job["source"]:
                    raise RuntimeError("the program raised StopIteration") from error
                raise

    program = Program(
        job["peer"], OfTheTests(job["uses_files"], job["patched"], job["seeds"]), is_program=True
    )

    def begin() -> None:
        report()
        sys.modules["solution"] = _solution(program, job["declared"])

    failure = _run_check(job, begin) if job["entry_point"] else _run_pytest(job, begin)
    report("failed: " + " ".join(failure.split())[:200] if failure else job["token"])


def _solution(program: Peer, functions: list[str]) -> ModuleType:
    """The program's module, once it has been imported."""
    module = program.listen()

    class Solution(ModuleType):
        __all__ = ()  # under a star import the program could replace `sorted`, or a test

        def __getattr__(self, name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            value = program.ask("getattr", module, name)
            if name[0].isupper() and name not in functions:
                program.classes.append(value)
            return value

        def __setattr__(self, name: str, value: Any) -> None:
            program.ask("setattr", module, name, value)

        def __delattr__(self, name: str) -> None:
            program.ask("delattr", module, name)

    return Solution("solution")


def _run_check(job: dict[str, Any], begin: Callable[[], None]) -> str | None:
    namespace: dict[str, Any] = {"__name__": TESTS}
    exec(job["stub"], namespace)  # it may define helpers that the tests use
    begin()
    try:
        namespace[job["entry_point"]] = candidate = getattr(sys.modules["solution"], job["entry_point"])
        exec(job["source"], namespace)
        namespace["check"](candidate)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _run_pytest(job: dict[str, Any], begin: Callable[[], None]) -> str | None:
    import pytest

    (file := Path(PRIVATE, f"{TESTS}.py")).parent.mkdir()
    file.write_text(job["source"])
    file.with_name("pytest.ini").write_text("")  # or pytest would look for settings in the folders above
    tally = _Tally(begin)
    unused = ("cacheprovider", "doctest", "faulthandler", "junitxml", "pastebin", "stepwise")
    options = ["-x", "--assert=plain", "--tb=no", "--capture=sys", *(f"-pno:{name}" for name in unused)]
    status = pytest.main([*options, "--noconftest", str(file)], plugins=[tally])
    if status or tally.awaited or not tally.passed:
        return tally.failure or "not every test ran"  # a program can raise pytest's own exceptions
    return None


class _Tally:
    def __init__(self, begin: Callable[[], None]) -> None:
        self._begin = begin
        self.awaited: set[str] = set()
        self.passed = False
        self.failure = ""

    def pytest_sessionstart(self) -> None:
        self._begin()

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
