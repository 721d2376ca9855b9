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
from pepo_rl.terminal import printable

_CODE_COLUMNS = (*columns.TEST_COLUMNS, "metadata", "starter_code", "test_info", "entry_point", "prompt")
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


class SourceReader:
    """Iterates over a settled source, and remembers how it read it."""

    def __init__(self, source: Source, role: Role, reward: str, system_prompt: str | None) -> None:
        if source.reward == "custom" and reward in ("math", "code"):
            raise UserError(f"{source.key}.reward must name its function, as file.py:name or module:name")
        self.source, self.name = source, str(source.name)
        self.own_reward = None if source.reward == "custom" else source.reward
        self.reward = self.own_reward or reward
        self.files = find_files(source, role)
        self.prompt_columns: dict[str, None] = {}
        self.answer_columns: dict[str, None] = {}
        self.remarks: list[str] = []
        self._system_prompt = system_prompt
        self._tables = {file for file in self.files if suffix(file) in TABLES}
        self._editable = not on_hub(source)

    def __iter__(self) -> Generator[Entry, None, None]:
        count = 0
        for file in self.files or [self.source.path]:
            first = count + 1
            for number, row in self._rows(file):
                count += 1
                try:
                    yield Entry(file, number, *self._problem(row, count, count == first))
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
        named = filter(None, (self.source.prompt_column, self.source.answer_column))
        expected = [part for column in named for part in (column, column.partition(".")[0])]
        return read_rows(file, expected=expected, remark=lambda said: self.remarks.append(f"{file} {said}"))

    def _problem(self, row: dict[str, Any], count: int, first: bool) -> tuple[Problem, Messages]:
        if self.reward == "code":
            row = {_native(key, row): value for key, value in row.items()}
        prompt = columns.find_prompt(row, self.source.prompt_column)
        if prompt is None:
            raise UserError(_no_column("prompt", self.source.prompt_column, row))
        if not prompt.value and self._editable:
            raise UserError(f"the prompt in {prompt.column!r} is empty")
        self.prompt_columns[prompt.column] = None
        answer = self._answer(row, first)
        others = dict(row)
        if not (self.reward == "code" and prompt.column == "prompt"):  # HumanEval's tests run after it
            others.pop(prompt.column, None)
        if answer and not isinstance(row.get(answer.column), list | dict) and answer.column != "solution":
            others.pop(answer.column, None)
        messages = prompt.value and worded(
            prompt.value, others, self.reward, self.source.instruction, self._system_prompt
        )
        ids = columns.find_cells(row, columns.ID_COLUMNS)
        given = columns.as_typed(ids[0].value) if ids else None
        name = printable(given) if given else f"{self.name}-{count}"  # ids go into messages and files
        return Problem(name, messages, answer.value if answer else None, others), prompt.value

    def _answer(self, row: dict[str, Any], first: bool) -> Cell | None:
        named = self.source.answer_column
        answer = columns.find_answer(row, named)
        if not named and (answer is None or columns.plain_name(answer.column) == "solution"):
            if self.reward == "code":
                return None
            if first and self.reward == "math" and has_tests(row):
                raise UserError("it has tests and no answer; set reward=code")
        if answer is None:
            if first and (named or self.reward == "math"):
                raise UserError(_no_column("answer", named, row))
            return None
        if self.reward == "math" and (answer.value or "").startswith(("[", "{")):
            (cell, *_) = columns.find_cells(row, ((answer.column,),))
            if isinstance(cell.value, list | dict) and len(cell.value) > isinstance(cell.value, list):
                raise UserError(
                    f"the answer {answer.value[:40]} has several parts, which could be alternatives or one "
                    f"tuple; write it as text, or pick a part as in data.answer_column={answer.column}.0"
                )
        self.answer_columns[answer.column] = None
        return answer


def has_tests(row: columns.Row) -> bool:
    return bool(columns.find_cells(row, (columns.TEST_COLUMNS,)))


def _native(key: str, row: dict[str, Any]) -> str:
    plain = columns.plain_name(key)
    return plain if plain in _CODE_COLUMNS and plain not in row else key


def _no_column(what: str, named: str | None, row: dict[str, Any]) -> str:
    have = ", ".join(repr(key[:40]) for key in list(row)[:20])
    if named:
        return f"there is no {what} column {named!r}; the columns are {have}"
    other = ", or use a reward that needs none" if what == "answer" else ""
    return f"no {what} column was found among {have}; name it with data.{what}_column{other}"
