"""Reads the cells in which a writer has put nested values as text."""

import ast
import json
import re
from typing import Any

from pepo_rl.cells import parsed, plain_name
from pepo_rl.data.rows.choices import LISTS
from pepo_rl.data.rows.columns import ROLES
from pepo_rl.errors import UserError

_NESTED = re.compile(r"""\s*[\[{]+\s*(["']|array\(|np\.|list\()""")
_STRING = r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?"""
# A value's end, and the blanks that NumPy writes before the next value in place of a comma.
_VALUE = re.compile(rf"""({_STRING}|[\]}})]|[\w.]++)(\s++(?=[\[{{'"\w.-]))?""", re.DOTALL)
_OPENS = re.compile(r"""\s*(\[\s*["']?)?\{\s*\\?["']""")
_CHAT_ROLE = re.compile(r"""["']role["']\s*:\s*["'](system|user)["']""")


def decoded(row: dict[str, Any], known: set[str], in_table: bool) -> dict[str, Any]:
    """`known` are the columns that may hold a prompt."""
    changed = {}
    for column, cell in row.items():
        if not isinstance(cell, str | list | dict):
            continue
        name, value = plain_name(column), cell
        if (
            in_table
            and isinstance(cell, str)
            and (_NESTED.match(cell) or (name in LISTS and cell[:1] == "["))
        ):
            value = _from_numpy(cell, column)
        if name in known:
            value = _listed_messages(value, column) or value
        if value is not cell:
            changed[column] = value
    return row | changed if changed else row


def _from_numpy(text: str, column: str) -> str:
    """`to_csv` writes a list as NumPy prints it, and Python would read ['a' 'b'] as ['ab']. Gives JSON."""
    with_commas = _VALUE.sub(lambda value: value[1] + "," if value[2] else value[1], text)
    if with_commas == text and "array(" not in text and "np." not in text:
        return text
    try:
        tree = ast.parse(with_commas.strip(), mode="eval")
        value = ast.literal_eval(_WithoutNumpy(column).visit(tree))
        return json.dumps(value, ensure_ascii=False)
    except UserError:
        raise
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


class _WithoutNumpy(ast.NodeTransformer):
    def __init__(self, column: str) -> None:
        self._column = column

    def visit_Call(self, node: ast.Call) -> Any:
        wraps = re.fullmatch(r"array|list|np\.\w+", ast.unparse(node.func)) and len(node.args) == 1
        return self.visit(node.args[0]) if wraps else node

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(None) if node.id == "nan" else node

    def visit_Constant(self, node: ast.Constant) -> Any:
        if node.value is Ellipsis:
            raise UserError(f"the list in {self._column!r} was cut short with '...'; save the rows as JSONL")
        return node


def _listed_messages(cell: Any, column: str) -> list[Any] | None:
    """The messages of a cell that holds them as text, as a list of texts, or without their list."""
    if isinstance(cell, str) and not _OPENS.match(cell):
        return None
    value = parsed(cell.strip()) if isinstance(cell, str) else cell
    if isinstance(value, str) and value.startswith("[") and _CHAT_ROLE.search(value):
        raise UserError(f"{column!r} opens like a list of messages, but is not valid JSON: {value[:40]!r}")
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if not isinstance(value, list):
        return None
    messages = [parsed(message) for message in value]
    return messages if all(map(_is_message, messages)) else None


def _is_message(value: Any) -> bool:
    fields = {str(key).casefold(): own for key, own in value.items()} if isinstance(value, dict) else {}
    has_role = str(fields.get("role", fields.get("from"))).casefold() in ROLES
    return has_role and bool(fields.keys() & {"content", "value", "tool_calls"})
