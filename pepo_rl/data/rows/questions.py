"""Puts a row's whole question together, with the answer that goes with it."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple

from pepo_rl.cells import Cell, Row, as_typed, find_cells, plain_name
from pepo_rl.config.data import Source
from pepo_rl.data.rows import columns
from pepo_rl.data.rows.choices import LETTERS, Choices, choice_columns, convention, find_choices
from pepo_rl.data.rows.columns import Messages
from pepo_rl.errors import UserError
from pepo_rl.rewards.code.suites import SUITE_COLUMNS, has_tests, holds_tests
from pepo_rl.rewards.math.golds import alternatives

_CONTEXT = ("context", "passage", "article", "paragraph", "story", "body")
_FORMATS = ("input_format", "output_format")  # Codeforces keeps these apart from the statement
_CODE_PROMPTS = (("description",), ("text",))
_CHOICE_ANSWERS = (
    ("answer_key", "correct_option", "correct_choice", "answer_index", "answer_idx", "correct"),
)
_CODE_COLUMNS = (*SUITE_COLUMNS, "starter_code")
_FOR_THE_PROMPT = (
    *(*_CONTEXT, *_FORMATS, "instruction", "input", "system", "system_prompt"),
    *("table", "documents", "figure", "diagram"),
)
# LaTeX's own braces stay, and {{x}} gives {x}.
_FIELD = re.compile(r"\{(\{[^{}]*\})\}|(?:\\[a-zA-Z]+|[_^])(?!\{\{)(?:\{[^{}]*\})+|\{([^\W\d][\w .-]*)\}")
_SAMPLED_ROWS = 2000


class Question(NamedTuple):
    messages: Messages | None  # None where the row has no prompt column, and empty where its cell is
    column: str
    answer: Cell | None
    lettered: bool  # the choices were added, so the answer is a letter


@dataclass
class Seen:
    """How a source's columns were read. Each dict is an ordered set."""

    prompt_columns: dict[str, None] = field(default_factory=dict)
    answer_columns: dict[str, None] = field(default_factory=dict)
    response_columns: dict[str, None] = field(default_factory=dict)
    columns: dict[str, None] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    left_out: dict[str, None] = field(default_factory=dict)  # these would belong in the prompt
    remarks: list[str] = field(default_factory=list)


class QuestionReader:
    """`rows` reads the source again from its start. `all_text` is for CSV, whose cells have no types.

    With `optional`, a column that the user did not name is an answer only if it reads as one.
    """

    def __init__(
        self,
        source: Source,
        reward: str,
        rows: Callable[[], Iterable[Row]],
        all_text: bool,
        optional: bool = False,
    ) -> None:
        self.source, self.reward, self.seen = source, reward, Seen()
        self._rows, self._all_text, self._optional = rows, all_text, optional and not source.answer_column
        self._last_layout: object = None

    def read(self, row: Row, *, answer_required: bool, prompt_required: bool = True) -> Question:
        used: list[str] = []
        extras = _for_the_prompt(tuple(row))
        try:
            prompt = self._prompt(row, used)
        except UserError:
            if prompt_required:
                raise
            prompt = None
        text = prompt.value[-1]["content"] if prompt and prompt.value else ""
        has_choices = bool(extras) and any(choice_columns(tuple(row))) and self.reward != "code"
        try:
            answer = self._answer(row, has_choices, answer_required)
        except UserError:
            if not self._optional:
                raise
            answer = None
        choices = find_choices(row, text, answer and answer.value) if has_choices else None
        lettered = False
        adds = self.source.prompt_template or extras
        # A list of messages is complete as it stands.
        if adds and prompt and len(prompt.value) == 1 and _is_text(row.get(prompt.column, "")):
            if self.source.prompt_template:
                lettered = bool(choices) and "{choices}" in self.source.prompt_template
                text = _filled(self.source.prompt_template, row, choices, used)
            else:
                text = text if self.source.prompt_column else self._with_context(text, row, used)
                if choices and (lettered := not choices.are_listed_in(text)):
                    text = f"{text.rstrip()}\n\n{choices.listed()}"
            prompt = Cell(prompt.column, [{"role": "user", "content": text}])
        if choices and (lettered or not text or choices.are_listed_in(text)):
            used += choices.columns
            answer = answer and Cell(answer.column, self._letter(choices, answer.value, lettered))
        self._note(tuple(row), used, answer)
        for key in extras:
            if key not in used and (cell := as_typed(row[key])) and cell not in text:
                self.seen.left_out[key] = None
        return Question(prompt and prompt.value, prompt.column if prompt else "", answer, lettered)

    def _prompt(self, row: Row, used: list[str]) -> Cell | None:
        if template := self.source.prompt_template:
            text = _filled(template, row, None, [])
            return Cell("", [{"role": "user", "content": text}] if text.strip() else [])
        prompt = columns.find_prompt(row, self.source.prompt_column)
        if not (prompt or self.source.prompt_column) and has_tests(row):
            cells = find_cells(row, _CODE_PROMPTS)
            prompt = columns.find_prompt(row, cells[0].column) if cells else None
        used += prompt.column.split(" + ") if prompt else []
        return prompt

    def _with_context(self, text: str, row: Row, used: list[str]) -> str:
        for key in reversed(_among(tuple(row), _FORMATS[::-1] if self.reward == "code" else _CONTEXT)):
            if isinstance(row[key], str) and (part := row[key].strip()):
                used.append(key)
                if self.reward == "code" and part not in text:
                    title = plain_name(key).replace("_", " ").capitalize()
                    text = f"{text.rstrip()}\n\n{title}:\n{part}"
                elif part not in text:
                    text = part + (" " if plain_name(key) == "body" else "\n\n") + text.lstrip()
        return text

    def _answer(self, row: Row, has_choices: bool, required: bool) -> Cell | None:
        named = self.source.answer_column
        if has_choices and not named and not columns.find_answer(row):
            named = next((cell.column for cell in find_cells(row, _CHOICE_ANSWERS)), None)
        return answer_for(self.reward, row, named, required=required)

    def _letter(self, choices: Choices, answer: str | None, lettered: bool) -> str | None:
        if choices.right is not None:
            return LETTERS[choices.right] if lettered else answer
        readings = choices.readings(answer or "")
        name = next((name for name in (self._convention, "letter", "text") if name in readings), None)
        return LETTERS[readings[name]] if name and (lettered or name.startswith("place")) else answer

    @cached_property
    def _convention(self) -> str:
        types = set()

        def sample() -> Iterator[tuple[Choices, str]]:
            for row in islice(self._rows(), _SAMPLED_ROWS):
                with suppress(UserError):  # it comes again, with its row's number
                    answer = self._answer(row, has_choices=True, required=False)
                    if answer and answer.value and (choices := find_choices(row, "", None)):
                        types.add(type(row.get(answer.column)))
                        yield choices, answer.value

        rows = list(sample())
        name = convention(rows, numbers_are_text=types == {str} and not self._all_text)
        if name != "letter":
            self.seen.remarks.append(f"an answer was taken to name a choice by its {name}")
        return name

    def _note(self, keys: tuple[str, ...], used: list[str], answer: Cell | None) -> None:
        seen = self.seen
        if (layout := (keys, used, answer and answer.column)) != self._last_layout:
            self._last_layout = layout
            seen.columns |= dict.fromkeys(keys)
            seen.used.update(used, _among(keys, _CODE_COLUMNS) if self.reward == "code" else ())
            seen.prompt_columns[" + ".join(dict.fromkeys(used))] = None
            seen.answer_columns |= {answer.column: None} if answer else {}


def answer_for(reward: str, row: Row, named: str | None, *, required: bool) -> Cell | None:
    """The answer as this reward reads it. `required` refuses a row that lacks a column which it needs."""
    answer = columns.find_answer(row, named)
    if not named and (answer is None or plain_name(answer.column) == "solution"):
        if reward == "code":
            return None
        if required and reward == "math" and has_tests(row):
            raise UserError("it has tests and no answer; set reward=code")
    if answer is None:
        if required and (named or reward == "math"):
            raise UserError(no_column("answer", named, row))
        return None
    if reward == "code" and holds_tests(answer.value or ""):
        return None
    if reward == "math" and (answer.value or "").startswith(("[", "{")) and not holds_tests(answer.value):
        (cell, *_) = find_cells(row, ((answer.column,),))
        if isinstance(cell.value, dict):
            simple = [key for key, part in cell.value.items() if not isinstance(part, list | dict)]
            pick = f", or pick one as in data.answer_column={answer.column}.{simple[0]}" if simple else ""
            raise UserError(
                f"the answer {answer.value[:40]} has several parts; grade it with reward=custom, whose "
                f"function finds them in problem.{answer.column.partition('.')[0]}{pick}"
            )
        if isinstance(cell.value, list) and len(cell.value) > 1:
            raise UserError(
                f"the answer {answer.value[:40]} has several parts, which could be alternatives or one "
                f"tuple; write it as text, or pick a part as in data.answer_column={answer.column}.0"
            )
        if len(listed := alternatives(answer.value)) == 1:
            return Cell(answer.column, listed[0].strip() or None)
    return answer


def no_column(what: str, named: str | None, row: Row) -> str:
    have = ", ".join(repr(key[:40]) for key in list(row)[:20])
    if named:
        return f"there is no {what} column {named!r}; the columns are {have}"
    other = ", or use a reward that needs none" if what == "answer" else ""
    return f"no {what} column was found among {have}; name it with data.{what}_column{other}"


def _filled(template: str, row: Row, choices: Choices | None, used: list[str]) -> str:
    def fill(match: re.Match[str]) -> str:
        if not (name := match[2]):
            return match[1] or match[0]
        if name == "choices" and any(choice_columns(tuple(row))):
            return choices.listed() if choices else ""
        if not (cells := find_cells(row, ((name,),))):
            raise UserError(no_column("data.prompt_template", name, row))
        used.append(cells[0].column)
        return as_typed(cells[0].value) or ""

    return _FIELD.sub(fill, template)


def _is_text(cell: Any) -> bool:
    return isinstance(cell, str) and not columns.LISTS_MESSAGES.match(cell)


@lru_cache(maxsize=256)
def _among(keys: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    return [key for name in names for key in keys if plain_name(key) == name]


@lru_cache(maxsize=256)
def _for_the_prompt(keys: tuple[str, ...]) -> list[str]:
    return [*_among(keys, _FOR_THE_PROMPT), *(key for kind in choice_columns(keys) for key in kind)]
