"""The code reward: 1 when the response's program passes every test."""

import ast
import json
import secrets
import socket
import warnings
from dataclasses import asdict
from decimal import Decimal, InvalidOperation
from typing import Any

from pepo_rl.config.reward import RewardConfig
from pepo_rl.records import Problem, Verdict
from pepo_rl.rewards.code.pytest_files import prepare
from pepo_rl.rewards.code.suites import Cases, TestFile, read_suite
from pepo_rl.sandbox.harness_tests import MORE_TIME
from pepo_rl.sandbox.sandbox import Failed, Sandbox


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
                self._run_tests(code, suite)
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

    def _run_tests(self, code: str, tests: TestFile) -> None:
        """The program has a sandbox of its own, so it can neither read the tests nor change how they run."""
        ready, token = prepare(tests), secrets.token_hex()
        stub = tests.stub if _is_python(tests.stub) else ""
        # A program is either whole, and may still use the stub's imports and helpers, or the stub's body.
        sources = [stub, code] if _is_python(code) or not tests.stub else [f"{tests.stub}\n{code}"]
        serving = {"task": "serve", "sources": sources, "uses_files": ready.uses_files}
        testing = asdict(ready) | {"task": "tests", "token": token, "stub": stub}
        testing |= {"entry_point": tests.entry_point, "declared": [*tests.declared, tests.entry_point]}
        ours, theirs = socket.socketpair()
        with (
            ours,
            theirs,
            self._sandbox.run(serving, peer=theirs) as program,
            self._sandbox.run(testing, peer=ours) as runner,
        ):
            outcome = MORE_TIME
            try:
                while outcome == MORE_TIME:
                    outcome = runner.line(self._seconds, beside=program).decode(errors="replace")
            except Failed as failure:
                raise Failed(program.last_words() or str(failure)) from None
            if outcome != token:
                raise Failed(outcome.removeprefix("failed: "))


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


def last_program(text: str) -> str | None:
    """What stands between the last two lines with three backticks, as in LiveCodeBench."""
    lines = text.split("\n")
    fences = [number for number, line in enumerate(lines) if "```" in line]
    return "\n".join(lines[fences[-2] + 1 : fences[-1]]) if len(fences) > 1 else None
