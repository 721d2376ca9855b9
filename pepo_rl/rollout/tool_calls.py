"""Finds the tool calls in a turn, and checks them against the tools' schemas."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pepo_rl.records import Message
from pepo_rl.rollout.call_formats import Format, load_json

Schema = Mapping[str, Any]

_DEEPEST = 64  # JSON's parser goes deeper than pickle can
_MOST_FAULTS = 64  # each may cost a pass over the turn
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    fault: str = ""  # why it cannot be made

    def entry(self) -> Message:
        """As an assistant's message lists it."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def parameters_of(tools: Sequence[Schema]) -> dict[str, dict[str, Schema]]:
    return {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in tools}


class CallReader:
    def __init__(self, form: Format, tools: Sequence[Schema]) -> None:
        self._format, self._parameters = form, parameters_of(tools)
        self._opener = re.compile(form.opener)
        self._reasoning = dict(form.reasoning)
        markers = (re.escape(marker) for pair in form.reasoning for marker in pair)
        self._next = re.compile("|".join([*markers, form.opener]))

    def read(self, text: str, opens_reasoning: bool) -> tuple[str, list[ToolCall]]:
        """The calls in a turn, after the words that come with them. If one is malformed, none is made."""
        start, functions, faults = self._scan(text, opens_reasoning)
        try:
            if faults:
                raise faults[0]
            calls = list(map(self._checked, functions))
            if _depth([call.arguments for call in calls]) >= _DEEPEST:
                raise ValueError("it is nested too deeply")
        except (ValueError, RecursionError) as error:
            return text, [ToolCall("", {}, f"the call is malformed: {error.__cause__ or error!s:.200}")]
        return text[:start].strip() if calls else text, calls

    def is_well_typed(self, call: ToolCall) -> bool:
        schemas = self._parameters[call.name]
        return all(_fits(value, schemas.get(key, {})) for key, value in call.arguments.items())

    def _scan(self, text: str, opens_reasoning: bool) -> tuple[int, list[Any], list[Exception]]:
        """From left to right, so that neither a marker in a call's string nor a call in reasoning counts."""
        start, functions, faults = len(text), list[Any](), list[Exception]()
        place, reasoned = _after(text, "</think>", 0) if opens_reasoning else 0, opens_reasoning
        while len(faults) < _MOST_FAULTS and (found := self._next.search(text, place)):
            if found[0] in self._reasoning:
                place, reasoned = _after(text, self._reasoning[found[0]], found.end()), True
            elif found[0] in self._reasoning.values():
                place = found.end()
                if not reasoned:  # it began unmarked
                    start, functions, faults = len(text), [], []
            else:
                start = min(start, found.start())
                try:
                    function, place = self._format.read(text, found)
                    functions += function if isinstance(function, tuple) else [function]
                except (ValueError, RecursionError) as error:
                    faults.append(error)
                    following = self._opener.search(text, found.end())
                    closed = following and following[0] == self._format.closer
                    place = following.end() if following and closed else max(found.end(), place + 1)
        return start, functions, faults

    def _checked(self, function: Any) -> ToolCall:
        name = str(function.get("name")) if isinstance(function, dict) else ""
        if name not in self._parameters:
            return ToolCall("", {}, f"the call names no tool; the tools are {', '.join(self._parameters)}")
        key = "parameters" if "arguments" not in function else "arguments"
        if stray := function.keys() - {"name", "type", "id", key}:
            return ToolCall(name, {}, f"the call is malformed: {min(stray):.50} is outside its arguments")
        arguments = function.get(key, {})
        if isinstance(arguments, str):  # Granite 4 often writes a string of JSON, as OpenAI's API does
            arguments = load_json(arguments)
        if not isinstance(arguments, dict):
            return ToolCall(name, {}, "the call is malformed: its arguments are not an object")
        schemas = self._parameters[name]
        return ToolCall(name, {key: self._typed(own, schemas.get(key, {})) for key, own in arguments.items()})

    def _typed(self, value: Any, schema: Schema) -> Any:
        """Text becomes what it spells, where the tool asks for that."""
        types = _types(schema)
        if not isinstance(value, str) or not types - {str} or (str in types and not self._format.untyped):
            return value
        if str in types and value != value.strip():
            return value
        spelt = _spelt(value.strip())
        if bool in types and int not in types and type(spelt) is int and spelt in (0, 1):
            return bool(spelt)
        wanted = type(spelt) in types or (self._format.untyped and str not in types)
        return spelt if wanted and not isinstance(spelt, str) else value


def _after(text: str, marker: str, start: int) -> int:
    found = text.find(marker, start)
    return len(text) if found < 0 else found + len(marker)


def _spelt(text: str) -> Any:
    """Templates write values as JSON or as Python does."""
    readers: list[Callable[[str], Any]] = [
        load_json,
        lambda text: json.loads(json.dumps(ast.literal_eval(text))),
        int,
    ]
    for read in readers:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text)
    return text


def _types(schema: Schema) -> set[type]:
    """Empty where any will do."""
    declared = schema.get("type", [])
    names = [
        *([declared] if isinstance(declared, str) else declared),
        *["null"] * bool(schema.get("nullable")),
    ]
    own = {kind for name in names for kind in _TYPES.get(name, ())}
    return own.union(*map(_types, schema.get("anyOf", ())))


def _fits(value: Any, schema: Schema) -> bool:
    types = _types(schema)
    if (types and type(value) not in types) or value not in (*schema.get("enum", [value]), None):
        return False
    return not isinstance(value, list) or all(_fits(item, schema.get("items", {})) for item in value)


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, inner), default=0)
