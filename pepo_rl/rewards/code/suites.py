"""Reads a code problem's tests, in the layouts of the public sets."""

import ast
import base64
import json
import pickletools
import re
import textwrap
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pepo_rl.cells import Row, as_typed, find_cells, plain_name

_CASE_COLUMNS = (
    *("public_test_cases", "private_test_cases"),  # LiveCodeBench
    *("public_tests", "private_tests", "generated_tests", "official_tests"),  # CodeContests, Codeforces
    *("input_output", "reward_model", "verification_info"),  # APPS and TACO, verl, open-r1
    *("tests", "test_cases"),
)
TEST_COLUMNS = (*_CASE_COLUMNS, "test", "test_code", "test_list")
SUITE_COLUMNS = (
    *TEST_COLUMNS,
    "test_setup_code",
    "test_imports",
    "test_info",
    "entry_point",
    "prompt",
    "metadata",
    "code",
)
_EMPTY: tuple[Any, ...] = (None, "", "[]", [], "{}", {})
_TESTS = re.compile(
    r"""\s*\[?\s*\{\s*["'](?:inputs?|outputs?|fn_name|test_cases|testtype|type|assert_case)["']"""
)
_LARGEST_CASES = 1 << 30  # bytes, once decompressed
_STRING_OPCODES = {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
_FRAMING_OPCODES = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}


@dataclass(frozen=True)
class Cases:
    """Inputs and their outputs: on stdin and stdout, or as JSON for a call to `function`."""

    pairs: list[tuple[str, str]]
    function: str | None
    wrapped: bool = False  # APPS puts most of its calls' results in a list of one


@dataclass(frozen=True)
class TestFile:
    """pytest functions, or a `check` function for `entry_point`, whose `stub` the program completes."""

    source: str
    entry_point: str | None = None
    stub: str = ""
    declared: tuple[str, ...] = ()  # the functions that the question asks for


def read_suite(columns: Mapping[str, Any]) -> Cases | TestFile:
    """Raises ValueError where the tests are missing or malformed."""
    suite = _suite(columns)
    if isinstance(suite, Cases) and not suite.pairs:
        raise ValueError("it has no test cases")
    return suite


def preview(columns: Mapping[str, Any]) -> Cases | TestFile:
    """Without LiveCodeBench's private cases, which run to hundreds of MB."""
    if columns.get("private_test_cases") in _EMPTY:
        return read_suite(columns)
    return _cases({**columns, "private_test_cases": None})


def suite_fault(columns: Mapping[str, Any]) -> str | None:
    try:
        preview(columns)
    except ValueError as error:
        return str(error)
    return None


def holds_tests(answer: str) -> bool:
    return bool(_TESTS.match(answer))


def assertions(columns: Mapping[str, Any]) -> list[str]:
    """MBPP's tests."""
    return _lines(columns.get("test_list"), "test_list")


def _suite(columns: Mapping[str, Any]) -> Cases | TestFile:
    source = columns.get("test") or columns.get("test_code")
    source = source if isinstance(source, str) else ""
    if any(columns.get(column) not in _EMPTY for column in _CASE_COLUMNS[: 2 if source else None]):
        return _cases(columns)
    if columns.get("entry_point") and "def check(" in source:
        if not str(name := columns["entry_point"]).isidentifier():
            raise ValueError(f"its entry_point, {name!r}, is not a function's name")
        return TestFile(source, name, stub if isinstance(stub := columns.get("prompt"), str) else "")
    if "def test" in source:
        return TestFile(source, declared=tuple(re.findall(r"def (\w+)\(", str(columns.get("test_info")))))
    if listed := assertions(columns):
        setup = [
            *_lines(columns.get("test_imports"), "test_imports"),
            str(columns.get("test_setup_code") or ""),
        ]
        body = textwrap.indent("\n".join([*setup, *listed]).replace("\r\n", "\n"), "    ")
        # The reference solution says whether a name such as `sum` is the program's or Python's.
        declared = re.findall(r"(?m)^def (\w+) ?\(", str(columns.get("code")))
        return TestFile(f"def test_assertions():\n{body}\n", declared=tuple(declared))
    if source:
        raise ValueError(
            "its tests hold neither pytest functions nor a check function with an entry_point column"
        )
    raise ValueError(f"it has no tests in any of the columns {', '.join(TEST_COLUMNS)}")


def _cases(columns: Mapping[str, Any]) -> Cases:
    cases = [case for column in _CASE_COLUMNS for case in _read_cases(columns.get(column), column)]
    of_livecodebench = any(column in columns for column in _CASE_COLUMNS[:2])
    metadata = _decoded(columns.get("metadata") or {}, "metadata") if of_livecodebench else {}
    if not isinstance(metadata, dict):
        raise ValueError("its metadata is not a JSON object")
    function = metadata.get("func_name") or next(filter(None, (case.get("fn_name") for case in cases)), None)
    if not function and any(
        case.get("testtype", case.get("type")) in ("functional", "function_call") for case in cases
    ):
        raise ValueError("its tests are calls, but name no function in func_name or fn_name")
    pairs = [(_call if function else _streams)(case["input"], case["output"]) for case in cases]
    return Cases(
        pairs, function, wrapped=bool(function) and isinstance(cases[0]["input"], list) if cases else False
    )


def _call(arguments: Any, result: Any) -> tuple[str, str]:
    if isinstance(arguments, str) and isinstance(result, str):
        return arguments, result
    if not isinstance(arguments, list):
        raise ValueError("a call's input is not a list of arguments")
    return "\n".join(map(json.dumps, arguments)), json.dumps(result)


def _streams(given: Any, expected: Any) -> tuple[str, str]:
    given, expected = (
        "\n".join(map(str, side)) if isinstance(side, list) else side for side in (given, expected)
    )
    if not isinstance(given, str) or not isinstance(expected, str | int):
        raise ValueError("a case needs an input and an output, both text")
    return given, str(expected)


def _read_cases(value: Any, column: str) -> list[dict[str, Any]]:
    """Takes a list of cases, or lists of inputs and outputs, under any of the keys that sets wrap them in."""
    value = [] if value in _EMPTY else _decoded(value, column)
    if isinstance(value, dict):
        if not str(language := value.get("language") or "python").lower().startswith("py"):
            raise ValueError(f"its tests are for {language}, and only Python is run")
        if wrapper := next((key for key in ("ground_truth", "test_cases") if key in value), None):
            return _read_cases(value[wrapper], column)
        inputs, outputs = (value.get(f"{key}s", value.get(key)) for key in ("input", "output"))
        if isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs):
            function = value.get("fn_name")
            return [
                {"input": i, "output": o, "fn_name": function} for i, o in zip(inputs, outputs, strict=True)
            ]
    if not isinstance(value, list) or not all(
        isinstance(case, dict) and {"input", "output"} <= case.keys() for case in value
    ):
        raise ValueError(f"its {column} is not a list of cases with an input and an output")
    return value


def _lines(value: Any, column: str) -> list[str]:
    lines = [] if value in _EMPTY else _decoded(value, column)
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise ValueError(f"its {column} is not a list of statements")
    return lines


def _decoded(value: Any, column: str) -> Any:
    """A table holds nested values as JSON or in Python's notation, and LiveCodeBench packs its own."""
    if not isinstance(value, str):
        return value
    try:
        if not value.lstrip().startswith(("[", "{")):
            return json.loads(_unpack(value))
        try:
            return json.loads(value)
        except json.JSONDecodeError:
            return ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError, zlib.error, RecursionError) as error:
        raise ValueError(f"its {column} cannot be read: {error}") from None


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


def has_tests(row: Row) -> bool:
    truths = find_cells(row, (("reward_model.ground_truth",),))
    named = [cell for cell in find_cells(row, (TEST_COLUMNS,)) if cell.column != "reward_model"]
    return bool(named) or any(holds_tests(as_typed(cell.value) or "") for cell in truths)


def with_code_names(row: Row) -> dict[str, Any]:
    """The row, with a column such as `Entry Point` under the name that the code reward reads."""
    plain = {key: plain_name(key) for key in row}
    renamed = {
        key: name
        for key, name in plain.items()
        if name in (*SUITE_COLUMNS, "starter_code") and name not in row
    }
    return {renamed.get(key, key): value for key, value in row.items()}
