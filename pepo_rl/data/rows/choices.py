"""Reads the choices of a multiple-choice row, and which of them its answer names."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from hashlib import blake2b
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from pepo_rl.cells import Row, as_typed, parsed, plain_name

LISTS = ("choices", "options", "answer_choices", "answer_options", "endings", "candidates")
_ONE_EACH = re.compile(r"(?:(?:option|choice|op|ending)_?)?([a-j])|(?:option|choice|ending)_?(\d)")
_WRONG = re.compile(r"(?:incorrect_answer|wrong_answer|distractor)s?_?\d?")
_LABEL = r"(?:^|(?<=[\s,]))\(?({}) ?[).:]\s*"


class Choices(NamedTuple):
    columns: list[str]
    texts: list[str]
    labels: tuple[str, ...] = ()  # the row's own
    right: int | None = None  # where the row keeps the right answer apart

    def listed(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False))

    def are_listed_in(self, question: str) -> bool:
        """Whether the question already lists them under their letters."""
        pairs = zip(LETTERS, self.texts, strict=False)
        return all(
            re.search(rf"\b{letter}\b[^\w]{{1,12}}{re.escape(text)}", question, re.I)
            for letter, text in pairs
        )

    def readings(self, answer: str) -> dict[str, int]:
        """The choice that this answer names, by each convention that it fits."""
        label, number = (
            answer.strip("(). ").upper(),
            int(answer) if re.fullmatch(r"[0-9]{1,2}", answer) else -9,
        )
        places = {
            "letter": self.labels.index(label)
            if label in self.labels
            else LETTERS.find(label)
            if len(label) == 1
            else -1,
            "place from 0": number,
            "text": self.texts.index(answer) if answer in self.texts else -1,
            "place from 1": number - 1,
        }
        return {name: place for name, place in places.items() if 0 <= place < len(self.texts)}


def convention(rows: Iterable[tuple[Choices, str]], numbers_are_text: bool) -> str:
    """An answer of 2 may be the second choice, the third or the one that says 2. Only many rows can tell."""
    fits = Counter(name for choices, answer in rows for name in choices.readings(answer))
    order = ["letter", "text", "place from 0"] if numbers_are_text else ["letter", "place from 0", "text"]
    return max([*order, "place from 1"], key=fits.__getitem__)


def find_choices(row: Row, question: str, answer: str | None) -> Choices | None:
    lists, one_each, wrong = choice_columns(tuple(row))
    choices = None
    if wrong and answer:
        texts = [answer, *(text for column in wrong for text in _texts(row[column]))]
        # An order that follows from the row alone is the same in every run.
        seed = ascii(question)
        texts.sort(key=lambda text: blake2b(f"{seed}{text!a}".encode()).digest())
        choices = Choices(wrong, texts, right=texts.index(answer))
    elif lists:
        choices = _from_one_cell(lists[0], parsed(row[lists[0]]))
    elif one_each:
        texts = [as_typed(row[column]) or "" for column in one_each]
        while texts and not texts[-1]:
            texts.pop()
        choices = Choices(one_each, texts)
    return choices if choices and 2 <= len(choices.texts) <= len(LETTERS) else None


@lru_cache(maxsize=256)
def choice_columns(keys: tuple[str, ...]) -> tuple[list[str], list[str], list[str]]:
    """Three kinds of column: with a list of all choices, with one choice each, and with wrong answers."""
    names = {key: plain_name(key) for key in keys}
    marks = {match[1] or match[2]: key for key in keys if (match := _ONE_EACH.fullmatch(names[key]))}
    # Columns a, b and c are more often operands.
    complete = {"A", "B", "C"} <= set(keys) or any(len(key) > 1 for key in marks.values())
    in_a_row = any(
        series.startswith("".join(sorted(marks))) for series in ("abcdefghij", "0123456789", "123456789")
    )
    return (
        [key for key in keys if names[key] in LISTS],
        [marks[mark] for mark in sorted(marks)] if complete and in_a_row else [],
        [key for key in keys if _WRONG.fullmatch(names[key])],
    )


def _from_one_cell(column: str, value: Any) -> Choices | None:
    labels: list[Any] = []
    if isinstance(value, list) and value and all(isinstance(each, dict) and "text" in each for each in value):
        value = {"text": [each["text"] for each in value], "label": [each.get("label") for each in value]}
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC's
        value, labels = value["text"], value.get("label") or []
    elif isinstance(value, dict):
        value = {label: text for label, text in value.items() if text is not None}
        value, labels = list(value.values()), list(value)
    elif isinstance(value, str):
        value = _split_at_letters(value)
    if not isinstance(value, list) or any(isinstance(each, list | dict) for each in value):
        return None
    texts = [as_typed(each) or "" for each in value]
    own = [re.match(_LABEL.format(letter), text, re.I) for letter, text in zip(LETTERS, texts, strict=False)]
    if all(own):
        texts = [text[label.end() :] for text, label in zip(texts, own, strict=False) if label]
    return Choices([column], texts, tuple(str(label).upper() for label in labels))


def _split_at_letters(text: str) -> list[str]:
    """As in "A) 12 B) 15", or MathQA's "a ) 12 , b ) 15"."""
    starts: list[int] = []
    for letter in LETTERS.lower() if text.lstrip("( ")[:1] == "a" else LETTERS:
        if not (label := re.compile(_LABEL.format(letter)).search(text, starts[-1] + 1 if starts else 0)):
            break
        starts.append(label.start())
    return [text[start:end].strip(" ,\n") for start, end in zip(starts, [*starts[1:], None], strict=False)]


def _texts(value: Any) -> list[str]:
    listed = parsed(value) if isinstance(value, str) and value.startswith(("['", '["')) else value
    return list(filter(None, map(as_typed, listed if isinstance(listed, list) else [value])))
