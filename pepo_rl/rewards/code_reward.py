"""The code reward: 1 when the response's program passes every test."""

import ast
import contextlib
import json
import secrets
import socket
import warnings
from decimal import Decimal, InvalidOperation
from typing import Any

from pepo_rl.records import Problem, Verdict
from pepo_rl.rewards.extraction import last_program
from pepo_rl.rewards.pytest_files import imported_modules, prepare
from pepo_rl.rewards.sandbox import Failed, Sandbox
from pepo_rl.rewards.settings import RewardConfig
from pepo_rl.rewards.suites import Cases, TestFile, read_suite


class CodeReward:
    def __init__(self, config: RewardConfig) -> None:
        self._sandbox = Sandbox(config)
        self._seconds = config.test_seconds
        warnings.filterwarnings("ignore", category=SyntaxWarning)  # parsing a model's code must print nothing

    def __call__(self, text: str, problem: Problem) -> Verdict:
        code = last_program(text)
        if not code or not code.strip():
            return Verdict(0.0, "no_answer", "there is no code block")
        try:
            suite = read_suite(problem.columns)
            if isinstance(suite, TestFile):
                (self._run_check if suite.entry_point else self._run_pytest)(code, suite)
            else:
                (self._run_calls if suite.function else self._run_scripts)(code, suite)
        except Failed as failure:
            return Verdict(0.0, "ok", str(failure))
        except (ValueError, SyntaxError, ChildProcessError) as error:
            return Verdict(0.0, "error", f"problem {problem.id}: {error}")
        return Verdict(1.0, "ok")

    def _run_scripts(self, code: str, cases: Cases) -> None:
        for number, (given, expected) in enumerate(cases.pairs, 1):
            with self._sandbox.run({"task": "script", "code": code}, given.encode()) as program:
                printed = program.output(self._seconds).decode(errors="replace")
            if not same_output(printed, expected):
                raise Failed(f"wrong output in case {number}")

    def _run_calls(self, code: str, cases: Cases) -> None:
        inputs = [given for given, _ in cases.pairs]
        job = {"task": "calls", "code": code, "function": cases.function, "inputs": inputs}
        with self._sandbox.run(job) as program:
            for number, (_, expected) in enumerate(cases.pairs, 1):
                result = json.loads(expected)
                unwrapped = result if cases.wrapped and isinstance(result, list) and len(result) == 1 else []
                if not _is_among(program.line(self._seconds), [result, *unwrapped]):
                    raise Failed(f"wrong result in case {number}")

    def _run_check(self, code: str, tests: TestFile) -> None:
        stub = tests.stub if _is_python(tests.stub) else ""
        # A program is either whole, and may still use the stub's imports and helpers, or the stub's body.
        sources = [stub, code] if _is_python(code) else [f"{tests.stub}\n{code}"]
        job = {"source": tests.source, "stub": stub, "names": [tests.entry_point]}
        self._run_tests(job, tests, apart=sources)

    def _run_pytest(self, code: str, tests: TestFile) -> None:
        file = prepare(tests)
        job = {"source": file.source, "names": file.names} | ({} if file.only_calls else {"code": code})
        self._run_tests(job, tests, apart=[code] if file.only_calls else [])

    def _run_tests(self, job: dict[str, Any], tests: TestFile, apart: list[str]) -> None:
        """`apart` is the program, where it gets a sandbox of its own and so never sees the tests."""
        token = secrets.token_hex()
        imports = sorted(imported_modules(ast.parse(tests.source)) - {"solution"})
        job = job | {"task": "tests", "token": token, "imports": imports, "entry_point": tests.entry_point}
        with contextlib.ExitStack() as stack:
            program = peer = None
            if apart:
                peer, other = map(stack.enter_context, socket.socketpair())
                program = stack.enter_context(
                    self._sandbox.run({"task": "serve", "sources": apart}, peer=other)
                )
            runner = stack.enter_context(self._sandbox.run(job, peer=peer))
            try:
                outcome = runner.line(self._seconds, beside=program).decode(errors="replace")
            except Failed as failure:
                raise Failed((program and program.last_words()) or str(failure)) from None
            if outcome != token:
                raise Failed(outcome)


def same_output(printed: str, expected: str) -> bool:
    """LiveCodeBench's rule: stripped lines match as text or as exactly equal lists of decimals."""
    if printed.strip().count("\n") != expected.strip().count("\n"):
        return False
    lines = zip(printed.strip().split("\n"), expected.strip().split("\n"), strict=True)
    return all(ours.strip() == theirs.strip() or _same_decimals(ours, theirs) for ours, theirs in lines)


def _same_decimals(printed: str, expected: str) -> bool:
    wanted = expected.split()
    try:
        return [*map(Decimal, wanted)] == [*map(Decimal, printed.split(maxsplit=len(wanted)))]
    except InvalidOperation:
        return False


def _is_among(line: bytes, expected: list[Any]) -> bool:
    try:
        return json.loads(line) in expected
    except (ValueError, RecursionError):
        return False


def _is_python(source: str) -> bool:
    try:
        ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
