"""The earlier tool calls of a prompt, in the form that chat templates take."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pepo_rl.errors import UserError

_KEPT = ("name", "tool_call_id", "reasoning_content", "thinking")


def has_calls(messages: Sequence[Mapping[str, Any]]) -> bool:
    return len(messages) > 1 and any(message.get("tool_calls") for message in messages)


def history_fields(message: Mapping[str, Any]) -> dict[str, Any]:
    """What a message of such a prompt has beside its role. Tables write null for a field that it lacks."""
    fields = {key: message[key] for key in _KEPT if message.get(key) is not None}
    content = message.get("content")
    if calls := message.get("tool_calls"):
        calls = _loaded(calls)
        fields["tool_calls"] = [
            _call(_loaded(call)) for call in (calls if isinstance(calls, list) else [calls])
        ]
        fields["content"] = "" if content is None else content
    elif message.get("role") == "tool" and not (
        content is None or isinstance(content, str) or _are_parts(content)
    ):
        fields["content"] = json.dumps(content, ensure_ascii=False, default=str)
    return fields


def calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """For a template that knows no calls, and would leave them out: each becomes a line of JSON."""
    lines = [
        json.dumps(call["function"], ensure_ascii=False, default=str)
        for call in message.get("tool_calls", ())
    ]
    return message | {"content": "\n".join(filter(None, [message["content"], *lines]))}


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"a tool call needs a function's name and arguments: {repr(call)[:80]}")
    # OpenAI's API writes them as text, which a template would quote once more.
    arguments = _loaded(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise UserError(f"the arguments of a tool call must be a JSON object: {repr(arguments)[:80]}")
    own_id = {"id": call["id"]} if call.get("id") is not None else {}
    return own_id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _loaded(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
