"""Turns the rows of a source into problems."""

import re
from collections.abc import Generator
from typing import Any, NamedTuple

from pepo_rl.data import columns
from pepo_rl.data.columns import Cell, Messages
from pepo_rl.data.instructions import worded
from pepo_rl.data.rows import TABLES, read_rows, suffix
from pepo_rl.data.settings import Role, Source
from pepo_rl.data.sources import find_files, on_hub
from pepo_rl.data.text_files import Rows
from pepo_rl.data.word_problems import word_problems
from pepo_rl.errors import UserError
from pepo_rl.records import Problem
from pepo_rl.rewards.settings import BUILT_IN
from pepo_rl.terminal import printable

_TEST_COLUMNS = ("public_test_cases", "private_test_cases", "test", "test_code")
_CODE_COLUMNS = (*_TEST_COLUMNS, "metadata", "starter_code", "test_info", "entry_point", "prompt")
# Decimal commas, rounded long numbers, the dates that 1/2 turns into, and accountants' negatives.
_REWRITTEN = re.compile(
    r"-?[\d.\s]*\d,(\d\d?|\d{4,})|-?0,\d+|-?\d[.,]\d+E\+\d+|\d\d?-[A-Z][a-z]{2}|[A-Z][a-z]{2}-\d\d"
    r"|\d\d?[./]\d\d?[./]\d{4}|\d{4}-\d\d-\d\d|\(\d[\d.]*\)|\d[\d.]*-"
)


class Entry(NamedTuple):
    file: str
    row: int
    problem: Problem  # it has no messages where a hub dataset's prompt is empty
    question: Messages  # before any wording was added
    others: columns.Row  # the cells that the messages and the answer do not repeat


class SourceReader:
    """Iterates over a settled source, and remembers how it read it."""

    def __init__(self, source: Source, role: Role, reward: str, system_prompt: str | None) -> None:
        if source.reward == "custom" and reward in BUILT_IN:
            raise UserError(f"{source.key}.reward must name its function, as file.py:name or module:name")
        self.source, self.name = source, str(source.name)
        self.own_reward = None if source.reward == "custom" else source.reward
        self.reward = self.own_reward or reward
        self.files = find_files(source, role)
        self.origins = self.files or [source.path]  # generated problems have no file
        self.prompt_columns: dict[str, None] = {}
        self.answer_columns: dict[str, None] = {}
        self.remarks: list[str] = []
        self._system_prompt = system_prompt
        self._tables = {file for file in self.files if suffix(file) in TABLES}
        self._editable = not on_hub(source)

    def __iter__(self) -> Generator[Entry, None, None]:
        count = 0
        for file in self.origins:
            first = count + 1
            for number, row in self._rows(file):
                count += 1
                try:
                    yield self._entry(file, number, row, count, count == first)
                except UserError as error:
                    raise UserError(f"{file}, row {number}: {error}") from None
        if not count:
            raise UserError(f"{self.source.key}={self.source.path}: it holds no rows")

    def doubt(self, entry: Entry) -> str | None:
        """Why a math problem's answer may not be what its author meant."""
        answer = entry.problem.answer
        if self.reward != "math":
            return None
        if answer is None:
            return "the row has no answer"
        if entry.file in self._tables and _REWRITTEN.fullmatch(answer):
            return f"{answer!r} is graded as typed; if it stands for a number, write it like -3.5 or 1/2"
        return None

    def _rows(self, file: str) -> Rows:
        if not self.files:
            return word_problems(str(self.source.split))
        named = (self.source.prompt_column, self.source.answer_column)
        return read_rows(file, named, self.remarks.append)

    def _entry(self, file: str, number: int, row: dict[str, Any], count: int, first: bool) -> Entry:
        if self.reward == "code":
            row = with_code_names(row)
        prompt = columns.find_prompt(row, self.source.prompt_column)
        if prompt is None:
            raise UserError(_no_column("prompt", self.source.prompt_column, row))
        if not prompt.value and self._editable:
            raise UserError(f"the prompt in {prompt.column!r} is empty")
        self.prompt_columns[prompt.column] = None
        others = dict(row)
        if not (self.reward == "code" and prompt.column == "prompt"):  # HumanEval's tests run after it
            others.pop(prompt.column, None)
        if answer := answer_for(self.reward, row, self.source.answer_column, required=first):
            self.answer_columns[answer.column] = None
            if not isinstance(row.get(answer.column), list | dict) and answer.column != "solution":
                others.pop(answer.column, None)
        messages = prompt.value and worded(
            prompt.value, others, self.reward, self.source.instruction, self._system_prompt
        )
        name = printable(columns.find_id(row) or f"{self.name}-{count}")  # ids go into messages and files
        # A custom reward may read any column by its name, even one that was taken for the answer.
        kept = others if self.reward in BUILT_IN else row
        problem = Problem(name, messages, answer.value if answer else None, kept)
        return Entry(file, number, problem, prompt.value, others)


def answer_for(reward: str, row: columns.Row, named: str | None, *, required: bool) -> Cell | None:
    """The answer as this reward reads it. `required` refuses a row that lacks a column which it needs."""
    answer = columns.find_answer(row, named)
    if not named and (answer is None or columns.plain_name(answer.column) == "solution"):
        if reward == "code":
            return None
        if required and reward == "math" and has_tests(row):
            raise UserError("it has tests and no answer; set reward=code")
    if answer is None:
        if required and (named or reward == "math"):
            raise UserError(_no_column("answer", named, row))
        return None
    if reward == "math" and (answer.value or "").startswith(("[", "{")):
        (cell, *_) = columns.find_cells(row, ((answer.column,),))
        if isinstance(cell.value, list | dict) and len(cell.value) > isinstance(cell.value, list):
            raise UserError(
                f"the answer {answer.value[:40]} has several parts, which could be alternatives or one "
                f"tuple; write it as text, or pick a part as in data.answer_column={answer.column}.0"
            )
    return answer


def has_tests(row: columns.Row) -> bool:
    return bool(columns.find_cells(row, (_TEST_COLUMNS,)))


def with_code_names(row: columns.Row) -> dict[str, Any]:
    """The row, with a column such as `Entry Point` under the name that the code reward reads."""
    plain = {key: columns.plain_name(key) for key in row}
    renamed = {key: name for key, name in plain.items() if name in _CODE_COLUMNS and name not in row}
    return {renamed.get(key, key): value for key, value in row.items()}


def _no_column(what: str, named: str | None, row: columns.Row) -> str:
    have = ", ".join(repr(key[:40]) for key in list(row)[:20])
    if named:
        return f"there is no {what} column {named!r}; the columns are {have}"
    other = ", or use a reward that needs none" if what == "answer" else ""
    return f"no {what} column was found among {have}; name it with data.{what}_column{other}"
