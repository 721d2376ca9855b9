"""Parts a supervised row into its question and the turns that follow it."""

from typing import Any, NamedTuple

from pepo_rl.cells import Row, Tiers, as_typed, find_cells, parsed
from pepo_rl.data.rows.columns import LISTS_MESSAGES, PROMPT_COLUMNS, Messages, named_cells, read_message
from pepo_rl.errors import UserError

_CONVERSATIONS: Tiers = (("messages", "conversations", "conversation"),)
_RESPONSES: Tiers = (("completion",), ("response",), ("output",))


class Parted(NamedTuple):
    question: dict[str, Any]  # the row less its response and its tools
    column: str
    continuation: Messages  # empty where there is nothing to train on
    tools: list[Any]


def part_row(row: Row, prompt_column: str | None, response_column: str | None) -> Parted | None:
    """None where the row has no column of responses."""
    question, tools = dict(row), []
    for column, cell in find_cells(row, (("tools",),)):
        if isinstance(listed := parsed(cell), list):
            tools = [_without_nulls(parsed(tool)) for tool in listed]
            del question[column]
    responses = named_cells(row, response_column, _RESPONSES)
    for column, cell in () if response_column else named_cells(row, prompt_column, _CONVERSATIONS):
        turns = _turns(cell, column)
        roles = [turn["role"] for turn in turns]
        if responses and roles[-1:] != ["assistant"]:
            break  # the messages are only the prompt
        asked = roles.index("user") if "user" in roles else len(roles)
        start = roles.index("assistant", asked) if "assistant" in roles[asked:] else len(roles)
        # Some sets repeat the first question as `prompt`, without the system message.
        repeats = [cell.column for cell in find_cells(row, PROMPT_COLUMNS[:1])]
        question = {key: cell for key, cell in question.items() if key not in (*repeats, column)}
        opening = turns[:start] if "user" in roles else []
        return Parted(
            question | {prompt_column or "messages": opening}, column, _trained(turns[start:]), tools
        )
    if not responses:
        return None
    column, cell = responses[0]
    question.pop(column, None)
    if not (turns := _turns(cell, column)) and cell != []:
        if isinstance(cell, list | dict):
            raise UserError(f"{column!r} must be text or a list of messages, not {repr(cell)[:40]}")
        turns = [{"role": "assistant", "content": cell if isinstance(cell, str) else as_typed(cell) or ""}]
    return Parted(question, column, _trained(turns), tools)


def is_trained(turn: dict[str, Any]) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0 and bool(_says(turn))


def _says(turn: dict[str, Any]) -> Any:
    return turn["content"].strip() or turn.get("tool_calls")


def _turns(cell: Any, column: str) -> Messages:
    """Empty unless the cell lists messages. As in OpenAI's format, a turn of weight 0 is only context."""
    listed = parsed(cell) if isinstance(cell, str) and LISTS_MESSAGES.match(cell) else cell
    if not (isinstance(listed, list) and all(isinstance(message, dict) for message in listed)):
        return []
    return [
        read_message(message, column, in_tool_history=True)
        | ({"weight": 0} if message.get("weight") == 0 else {})
        for message in listed
    ]


def _trained(turns: Messages) -> Messages:
    """As far as the last that is trained on."""
    return turns[: max((at + 1 for at, turn in enumerate(turns) if is_trained(turn)), default=0)]


def _without_nulls(value: Any) -> Any:
    """Parquet gives each tool every other tool's parameters, as null."""
    if isinstance(value, dict):
        return {key: _without_nulls(own) for key, own in value.items() if own is not None or key == "default"}
    return value
