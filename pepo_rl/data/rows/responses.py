"""Parts a supervised row into its question and the turns that follow it."""

import re
from typing import Any, NamedTuple

from pepo_rl.cells import Cell, Row, Tiers, as_typed, find_cells, parsed, plain_name
from pepo_rl.config.data import Source
from pepo_rl.data.rows.columns import LISTS_MESSAGES, PROMPT_COLUMNS, Messages, named_cells, read_message
from pepo_rl.errors import UserError

_CONVERSATIONS: Tiers = (("messages", "conversations", "conversation"),)
_RESPONSES: Tiers = (("completion",), ("response",), ("output",))
_WORKED_ANSWER = re.compile(r"(?m)^#### *-?[\d,.]+\s*\Z")  # GSM8K's is both the response and the answer
_MASKS = {"0": True, "0.0": True, "false": True, "1": False, "1.0": False, "true": False}


class Parted(NamedTuple):
    question: dict[str, Any]  # the row less what the other fields hold
    column: str
    earlier: Messages  # from the columns `system` and `history`, to go before the question
    continuation: Messages  # empty where there is nothing to train on
    tools: list[Any]


def part_row(row: Row, source: Source) -> Parted | None:
    """None where the row has no column of responses."""
    if not (found := _response(row, source)):
        return None
    question, (column, cell) = dict(row), found
    turns = _turns(cell, column)
    roles = [turn["role"] for turn in turns]
    is_conversation = roles[:1] in (["system"], ["user"]) or plain_name(column) in _CONVERSATIONS[0]
    if column != source.answer_column and not (isinstance(cell, str) and _WORKED_ANSWER.search(cell)):
        question.pop(column, None)
    if is_conversation:
        asked = roles.index("user") if "user" in roles else len(roles)
        start = roles.index("assistant", asked) if "assistant" in roles[asked:] else len(roles)
        for repeat in find_cells(row, PROMPT_COLUMNS[:1]):  # the first question, without its system message
            question.pop(repeat.column, None)
        name = source.prompt_column or (column if column in PROMPT_COLUMNS[1] else "messages")
        question[name], turns = turns[:start] if "user" in roles else [], turns[start:]
    elif not turns and cell != []:
        if isinstance(cell, list | dict):
            raise UserError(f"{column!r} must be text or a list of messages, not {repr(cell)[:40]}")
        turns = [{"role": "assistant", "content": cell if isinstance(cell, str) else as_typed(cell) or ""}]
    tools = [_without_nulls(parsed(tool)) for tool in _take_list(question, "tools")]
    return Parted(question, column, _earlier(question, roles), _trained(turns), tools)


def _response(row: Row, source: Source) -> Cell | None:
    """A conversation goes before a column of responses, unless it is only their prompt."""
    responses = named_cells(row, source.response_column, _RESPONSES)
    for column, cell in (
        () if source.response_column else named_cells(row, source.prompt_column, _CONVERSATIONS)
    ):
        turns = _turns(cell, column)
        if (turns and turns[-1]["role"] == "assistant") or (not responses and (turns or not cell)):
            return Cell(column, cell)
    return responses[0] if responses else None


def _earlier(question: dict[str, Any], roles: list[str]) -> Messages:
    """Alpaca's. Its `history` lists pairs of a question and an answer."""
    messages: Messages = []
    for column, cell in find_cells(question, (("system", "system_prompt"),)):
        if (text := as_typed(question.pop(column))) and not messages and "system" not in roles:
            messages.append({"role": "system", "content": cell if isinstance(cell, str) else text})
    for pair in _take_list(question, "history"):
        if not (isinstance(pair, list) and list(map(type, pair)) == [str, str]):
            raise UserError(f"'history' must list pairs of a question and its answer, not {repr(pair)[:40]}")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return messages


def _take_list(question: dict[str, Any], name: str) -> list[Any]:
    for column, cell in find_cells(question, ((name,),)):
        if isinstance(listed := parsed(cell), list):
            del question[column]
            return listed
    return []


def is_trained(turn: dict[str, Any]) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0 and bool(_says(turn))


def _says(turn: dict[str, Any]) -> Any:
    return turn["content"].strip() or turn.get("tool_calls")


def _turns(cell: Any, column: str) -> Messages:
    """Empty unless the cell lists messages."""
    listed = parsed(cell) if isinstance(cell, str) and LISTS_MESSAGES.match(cell) else cell
    if not (isinstance(listed, list) and all(isinstance(message, dict) for message in listed)):
        return []
    return [read_message(own, column, in_tool_history=True) | _weight(own) for own in listed]


def _weight(message: dict[str, Any]) -> dict[str, int]:
    """A turn is only context with OpenAI's weight of 0, or a mark like Axolotl's `train: false`."""
    marks = {as_typed(message.get(name)) for name in ("weight", "train", "training", "loss")} - {None}
    if partial := [mark for mark in marks if str(mark).casefold() not in _MASKS]:
        raise UserError(f"a turn's weight must be 0 or 1, not {partial[0]!s:.40}")
    return {"weight": 0} if any(_MASKS[str(mark).casefold()] for mark in marks) else {}


def _trained(turns: Messages) -> Messages:
    """As far as the last that is trained on."""
    return turns[: max((at + 1 for at, turn in enumerate(turns) if is_trained(turn)), default=0)]


def _without_nulls(value: Any) -> Any:
    """Parquet gives each tool every other tool's parameters, as null."""
    if isinstance(value, dict):
        return {key: _without_nulls(own) for key, own in value.items() if own is not None or key == "default"}
    return value
