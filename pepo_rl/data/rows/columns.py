"""Finds a row's prompt, answer and id, and reads them as typed."""

import re
from typing import Any, TypeAlias

from pepo_rl.cells import Cell, Row, Tiers, as_typed, find_cells, parsed, plain_name
from pepo_rl.data.rows.tool_history import has_calls, history_fields
from pepo_rl.errors import UserError
from pepo_rl.rewards.math.extraction import last_boxes

Messages: TypeAlias = list[dict[str, Any]]

# The first tier that a row has is used. Within a tier no name is likelier, so its columns must agree.
PROMPT_COLUMNS: Tiers = (
    ("prompt", "question", "problem", "question_content", "query"),
    ("messages", "context_messages", "conversations"),
    ("input", "instruction"),
    ("problem_statement", "question_stem"),
)
_ANSWER_COLUMNS: Tiers = (
    ("reward_model.ground_truth",),
    ("answer", "final_answer", "ground_truth", "expected_answer", "correct_answer", "gold_answer", "gold"),
    ("target", "label"),
    ("solution",),
)
_ID_COLUMNS: Tiers = (
    ("id", "unique_id", "task_id", "question_id", "problem_id", "uid", "idx", "extra_info.index"),
)
KNOWN_COLUMNS = {
    name
    for tier in (*PROMPT_COLUMNS, *_ANSWER_COLUMNS, ("response", "completion", "test_list", "input_output"))
    for name in tier
}

ROLES = {"human": "user", "gpt": "assistant"} | {
    role: role for role in ("system", "developer", "user", "assistant", "tool")
}
LISTS_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']""")
MEDIA_PART = re.compile("image|audio|video|file|document")  # in the type of a message's part
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_PROSE = re.compile(r"(?<![\\\w])[A-Za-z]{2,}(\s+[A-Za-z]{2,}){2}|\n")


def named_cells(row: Row, column: str | None, tiers: Tiers) -> list[Cell]:
    if column is None:
        return find_cells(row, tiers)
    return [Cell(column, row[column])] if column in row else find_cells(row, ((column,),))


def find_prompt(row: Row, prompt_column: str | None = None) -> Cell | None:
    """The prompt's column and its messages, which are none where the cell is empty."""
    cells = named_cells(row, prompt_column, PROMPT_COLUMNS)
    if len(cells) == 1:
        return Cell(cells[0].column, _messages(cells[0].value, cells[0].column))
    read = [Cell(column, _messages(value, column)) for column, value in cells]
    filled = [cell for cell in read if cell.value] or read[:1]
    if len(filled) <= 1:
        return filled[0] if filled else None
    if filled[0].column == "prompt" and isinstance(row["prompt"], list):  # verl and TRL keep the raw text too
        return filled[0]
    texts = [" ".join(message["content"].strip() for message in cell.value) for cell in filled]
    for cell, text in zip(filled, texts, strict=True):
        if all(other in text for other in texts):
            return cell
    alpaca = {plain_name(cell.column): cell for cell in filled if isinstance(row.get(cell.column), str)}
    if alpaca.keys() == {"instruction", "input"}:
        task, given = alpaca["instruction"].column, alpaca["input"].column
        return Cell(
            f"{task} + {given}", [{"role": "user", "content": f"{row[task].rstrip()}\n\n{row[given]}"}]
        )
    raise _ambiguous(filled, "prompt")


def _messages(value: Any, column: str) -> Messages:
    if isinstance(value, str):
        if not LISTS_MESSAGES.match(value):
            return [{"role": "user", "content": value}] if value.strip() else []
        value = parsed(value)
    if value is None or value == []:
        return []
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise UserError(f"{column!r} must be text or a list of messages, not {repr(value)[:40]}")
    messages = [read_message(message, column, has_calls(value)) for message in value]
    if messages[-1]["role"] not in ("user", "tool"):
        raise UserError(
            f"{column!r} ends with a message of the role {messages[-1]['role']}, which could give the answer "
            "away; a prompt must end with the user's. To train on the assistant's turns, use method=sft"
        )
    return messages if messages[-1]["content"].strip() or has_calls(messages) else []


def read_message(message: dict[str, Any], column: str, in_tool_history: bool) -> dict[str, Any]:
    message = {key.casefold(): value for key, value in message.items()}
    fields = history_fields(message) if in_tool_history else {}
    role = message.get("role", message.get("from"))
    content = fields.get("content", message.get("content", message.get("value")))
    if isinstance(content, list):
        content = "".join(_text_of(part, column) for part in content)
    if str(role).casefold() not in ROLES or not isinstance(content, str):
        raise UserError(
            f"a message in {column!r} needs a role (system, user, assistant or tool), and text as its "
            f"content: {repr(message)[:80]}"
        )
    return {"role": ROLES[str(role).casefold()]} | fields | {"content": content}


def _text_of(part: Any, column: str) -> str:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return part["text"]
    if isinstance(part, dict) and MEDIA_PART.search(str(part.get("type"))):
        return ""  # its row is counted, and not trained on
    raise UserError(f"a message in {column!r} has a part that is not text")


def find_answer(row: Row, answer_column: str | None = None) -> Cell | None:
    """The answer's column and its text, which is None where the cell holds no answer."""
    cells = named_cells(row, answer_column, _ANSWER_COLUMNS)
    if len(cells) <= 1:
        return (
            Cell(cells[0].column, _final_answer(as_typed(cells[0].value), cells[0].column)) if cells else None
        )
    read = [Cell(column, _final_answer(as_typed(value), column)) for column, value in cells]
    filled = [cell for cell in read if cell.value is not None] or read
    if len({cell.value and comparable(cell.value) for cell in filled}) > 1:
        raise _ambiguous(filled, "answer")
    return filled[0]


def find_id(row: Row) -> str | None:
    for cell in find_cells(row, _ID_COLUMNS):
        if name := as_typed(cell.value):
            return name
    return None


def comparable(answer: str) -> str:
    """Equal for spellings of one answer that need no verifier to tell: 025, 25 and 25.0."""
    if answer.isdigit() and answer[0] != "0":
        return answer
    text = "".join(answer.split())
    if number := re.fullmatch(r"(-?)0*(\d+?)(?:\.0*|(\.\d*[1-9])0*)?", text if len(text) < 100 else ""):
        return "".join(number.groups(""))
    return text


def _final_answer(text: str | None, column: str) -> str | None:
    if text is None:
        return None
    if "####" in text:  # GSM8K's worked answers
        final = text.rpartition("####")[2].strip()
        if final and "\n" not in final:
            return final.replace(",", "") if _THOUSANDS.fullmatch(final) else final
    if plain_name(column) == "solution":  # TRL's name for an answer, and everyone else's for the working
        return _boxed(text) if "\\boxed" in text else None if _PROSE.search(text) else text
    return text


def _boxed(solution: str) -> str | None:
    """A solution's boxed answer. Several boxes are kept as boxes, for the reward to interpret."""
    found = [content.strip() for content in last_boxes(solution)]
    return found[0] if len(found) == 1 else ", ".join(f"\\boxed{{{content}}}" for content in found) or None


def _ambiguous(cells: list[Cell], what: str) -> UserError:
    names = " and ".join(repr(cell.column) for cell in cells)
    return UserError(f"{names} differ, and each could be the {what}; choose one with data.{what}_column")
