"""Reads a code problem's tests from the columns of LiveCodeBench, KodCode or HumanEval."""

import base64
import json
import pickletools
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_CASE_COLUMNS = ("public_test_cases", "private_test_cases")
_LARGEST_CASES = 1 << 30  # bytes, once decompressed
_STRING_OPCODES = {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
_FRAMING_OPCODES = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}


@dataclass(frozen=True)
class Cases:
    """Inputs and their outputs: on stdin and stdout, or as JSON for a call to `function`."""

    pairs: list[tuple[str, str]]
    function: str | None


@dataclass(frozen=True)
class TestFile:
    """pytest functions, or a `check` function for `entry_point`, whose `stub` the program completes."""

    source: str
    entry_point: str | None = None
    stub: str = ""
    declared: tuple[str, ...] = ()  # the functions that the question asks for


def read_suite(columns: Mapping[str, Any]) -> Cases | TestFile:
    """Raises ValueError where the tests are missing or malformed."""
    if fault := suite_fault(columns):
        raise ValueError(fault)
    if not _has_cases(columns):
        source = _test_source(columns)
        if not _is_check(columns):
            return TestFile(source, declared=tuple(re.findall(r"def (\w+)\(", str(columns.get("test_info")))))
        stub = columns.get("prompt")
        return TestFile(source, columns["entry_point"], stub if isinstance(stub, str) else "")
    cases = [case for column in _CASE_COLUMNS for case in _read_cases(columns.get(column), column)]
    if not cases:
        raise ValueError("it has no test cases")
    function = _function(columns)
    if not function and any(case.get("testtype") == "functional" for case in cases):
        raise ValueError("its tests are calls, but its metadata has no func_name")
    return Cases([(case["input"], case["output"]) for case in cases], function)


def suite_fault(columns: Mapping[str, Any]) -> str | None:
    """What can be seen to be wrong without decoding the private cases, which run to hundreds of MB."""
    if _has_cases(columns):
        try:
            _read_cases(columns.get("public_test_cases"), "public_test_cases")
            _function(columns)
        except ValueError as error:
            return str(error)
        return None
    source = _test_source(columns)
    if not source:
        return "it has no tests in public_test_cases, private_test_cases, test or test_code"
    if _is_check(columns) and not str(columns["entry_point"]).isidentifier():
        return f"its entry_point, {columns['entry_point']!r}, is not a function's name"
    if _is_check(columns) or "def test" in source:
        return None
    return "its tests hold neither pytest functions nor a check function with an entry_point column"


def _has_cases(columns: Mapping[str, Any]) -> bool:
    return any(columns.get(column) not in (None, "", "[]", []) for column in _CASE_COLUMNS)


def _test_source(columns: Mapping[str, Any]) -> str:
    source = columns.get("test") or columns.get("test_code")
    return source if isinstance(source, str) else ""


def _is_check(columns: Mapping[str, Any]) -> bool:
    return bool(columns.get("entry_point")) and "def check(" in _test_source(columns)


def _function(columns: Mapping[str, Any]) -> str | None:
    metadata = columns.get("metadata") or {}
    try:
        return (json.loads(metadata) if isinstance(metadata, str) else metadata).get("func_name")
    except (ValueError, AttributeError):
        raise ValueError("its metadata is not a JSON object") from None


def _read_cases(value: Any, column: str) -> list[dict[str, str]]:
    cases = value or []
    if isinstance(cases, str):
        try:
            cases = json.loads(cases if cases.lstrip().startswith("[") else _unpack(cases))
        except (ValueError, zlib.error, RecursionError) as error:
            raise ValueError(f"its {column} cannot be read: {error}") from None
    if not isinstance(cases, list) or not all(
        isinstance(case, dict) and isinstance(case.get("input"), str) and isinstance(case.get("output"), str)
        for case in cases
    ):
        raise ValueError(f"its {column} is not a list of cases with an input and an output, both text")
    return cases


def _unpack(encoded: str) -> str:
    """Base64 of zlib of a pickle of one string. It is only scanned: loading a pickle can run code."""
    inflater = zlib.decompressobj()
    pickled = inflater.decompress(base64.b64decode(encoded), _LARGEST_CASES)
    if inflater.unconsumed_tail:
        raise ValueError(f"it unpacks to more than {_LARGEST_CASES:,} bytes")
    content = [
        (op.name, arg) for op, arg, _ in pickletools.genops(pickled) if op.name not in _FRAMING_OPCODES
    ]
    if len(content) != 1 or content[0][0] not in _STRING_OPCODES:
        raise ValueError("its pickle holds something other than one string")
    return str(content[0][1])
