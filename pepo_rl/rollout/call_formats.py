"""The ways in which models write a tool call.

transformers' parser strips values, and takes a marker inside a string for the call's end. These readers give
the arguments as they were written, or raise ValueError.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

Parameters = Mapping[str, Collection[str]]  # their names, by tool
# From the text and the opener found in it: the call as {"name": ..., "arguments": ...}, and where it ends.
Read = Callable[[str, re.Match[str]], tuple[Any, int]]

_THINK = (("<think>", "</think>"),)
_GEMMA_TOKEN = re.compile(
    r'\s*(?:<\|"\|>(?P<string>.*?)<\|"\|>(?=\s*[,:}\]])|(?P<json>"(?:[^"\\]|\\.)*+"|[{}\[\],:])'
    r'|(?P<word>[^{}\[\],:<"]+))',
    re.DOTALL,
)
_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}


@dataclass(frozen=True)
class Format:
    opener: str  # a pattern for where the model sets out to call, well or badly
    read: Read
    closer: str = ""
    reasoning: Sequence[tuple[str, str]] = _THINK  # the markers round text in which a call is only thought of
    untyped: bool = False  # 7 and "7" are written alike, so only the tool's schema tells them apart
    taught_by: str = ""  # text by which a prompt that explains this format is known


def known_formats(parameters: Parameters) -> list[Format]:
    """Of two that can read the same text, the stricter comes first."""
    names = "|".join(map(re.escape, parameters))
    return [
        Format(  # Qwen3.5, Qwen3-Coder and Nemotron
            r"</?tool_call>|<function=",
            partial(_read_tags, _QWEN_TAGS, parameters),
            "</tool_call>",
            untyped=True,
            taught_by="<function=",
        ),
        Format(  # GLM
            r"</?tool_call>",
            partial(_read_tags, _GLM_TAGS, parameters),
            "</tool_call>",
            untyped=True,
            taught_by="<arg_key>",
        ),
        Format(r"</?tool_call>", _read_hermes, "</tool_call>", taught_by="<tool_call>"),  # Qwen3 and Granite
        Format(
            r"<\|tool_call>|<tool_call\|>",
            _read_gemma,
            "<tool_call|>",
            (*_THINK, ("<|channel>", "<channel|>")),
        ),
        Format(  # gpt-oss. Only a message's header can call, so its reasoning needs no markers
            r"(?:\A|<\|start\|>assistant)(?: ?<\|channel\|>\w+(?: json)?)? ?to=",
            partial(_read_named, r"(?:functions\.)?([^\s<]+).{0,100}?<\|message\|>", r"\Z|<\|"),
            reasoning=(),
        ),
        Format(  # Mistral
            r"\[TOOL_CALLS\]",
            partial(_read_named, r"\s*([^\s\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]", r"\Z|\[TOOL_CALLS\]"),
            reasoning=(*_THINK, ("[THINK]", "[/THINK]")),
        ),
        Format(  # Llama 3. It has no marker, and an answer such as {"name": "Paris"} is no call
            rf"<\|python_tag\|>|<function=|\A\s*\[(?:{names})\(|\{{(?=[^{{}}]{{0,300}}?[\"']"
            rf"(?:name[\"']\s*:\s*[\"'](?:{names})[\"']|(?:parameters|arguments)[\"']\s*:\s*[{{\"]))",
            _read_bare_json,
        ),
    ]


def own_format(tokenizer: Any, tools: Sequence[Any]) -> Format | None:
    """The one that the tokenizer's `response_template` describes."""
    field = (getattr(tokenizer, "response_template", None) or {}).get("fields", {}).get("tool_calls", {})
    literals = [field["open"]] if isinstance(field.get("open"), str) else field.get("open", ())
    # With blanks in front, a search would be quadratic in a run of them.
    pattern = field.get("open_pattern", "").removeprefix(r"\s*") or "|".join(map(re.escape, literals))

    def read(text: str, opener: re.Match[str]) -> tuple[Any, int]:
        try:
            message = tokenizer.parse_response(text[opener.start() :], prefix="", tools=tools)
            return tuple(entry.get("function", entry) for entry in message["tool_calls"]), len(text)
        except (LookupError, TypeError, AttributeError):
            raise ValueError("it does not have the form that was asked for") from None

    return Format(pattern, read) if pattern else None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(pairs)) < len(pairs):
        raise ValueError("it gives a key twice")
    return unique


load_json = partial(json.loads, object_pairs_hook=_unique)
_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def _expect(pattern: str, text: str, start: int) -> re.Match[str]:
    if not (found := re.compile(pattern).match(text, start)):
        raise ValueError("it does not have the form that was asked for")
    return found


def _json_at(text: str, start: int) -> tuple[Any, int]:
    return _DECODER.raw_decode(text, _expect(r"\s*", text, start).end())


def _read_hermes(text: str, opener: re.Match[str]) -> tuple[Any, int]:
    start = _expect("<tool_call>", text, opener.start()).end()
    try:
        call, end = _json_at(text, start)
        return call, _expect(r"\s*(?:</tool_call>|\Z)", text, end).end()
    except ValueError:
        load_json(text[start:].partition("</tool_call>")[0])  # its error counts lines from the call's start
        raise


def _read_bare_json(text: str, opener: re.Match[str]) -> tuple[Any, int]:
    call, end = _json_at(text, opener.start() if opener[0] == "{" else opener.end())
    _expect(r'(?!\s*,\s*")', text, end)  # an argument after a brace that closed too early
    return call, end


def _read_named(header: str, follows: str, text: str, opener: re.Match[str]) -> tuple[Any, int]:
    named = _expect(header, text, opener.end())
    arguments, end = _json_at(text, named.end())
    return {"name": named[1], "arguments": arguments}, _expect(rf"\s*(?={follows})", text, end).end()


def _read_gemma(text: str, opener: re.Match[str]) -> tuple[Any, int]:
    """JSON with bare keys, and with strings between two <|"|> that escape nothing."""
    named = _expect(r"<\|tool_call>call:([^\s{<]+)", text, opener.start())
    pieces, end = [], named.end()
    while token := _GEMMA_TOKEN.match(text, end):
        end = token.end()
        if token["string"] is not None:
            if re.search(r'[:,\[]<\|"\|>', token["string"]):
                raise ValueError("a string is not closed")
            pieces.append(json.dumps(token["string"]))
        elif word := (token["word"] or "").strip():
            pieces.append(json.dumps(word) if text.startswith(":", end) else _PYTHON_WORDS.get(word, word))
        else:
            pieces.append(token["json"] or "")
    end = _expect(r"\s*(?:<tool_call\|>|\Z)", text, end).end()
    return {"name": named[1], "arguments": load_json("".join(pieces))}, end


@dataclass(frozen=True)
class _Tags:
    """The patterns of a format that puts each value, unescaped, between two tags."""

    start: str
    key: str
    value_end: str
    end: str
    remains: str  # what a damaged argument leaves in the value before it


# One line break on each side of a value belongs to the format.
_QWEN_TAGS = _Tags(
    r"(?:<tool_call>\s*)?<function=([^<>\n]+)>",
    r"<parameter=([^<>\n]+)>\n?",
    r"\n?</parameter>",
    r"</function>\s*(?:</tool_call>|\Z)",
    r"\n</parameter>\n",
)
_GLM_TAGS = _Tags(
    r"<tool_call>\s*([^\s<]+)",
    r"<arg_key>([^<>\n]+)</arg_key>\s*<arg_value>",
    "</arg_value>",
    "</tool_call>",
    "</?arg_key>",
)


def _read_tags(tags: _Tags, parameters: Parameters, text: str, opener: re.Match[str]) -> tuple[Any, int]:
    """A closing tag ends a value only where the call can go on from it."""
    follows = rf"\s*(?:{tags.key}|{tags.end}|\Z)"
    value_end = re.compile(f"{tags.value_end}(?={follows})")
    named = _expect(tags.start, text, opener.start())
    pairs, place = [], _expect(follows, text, named.end())
    while place[1]:
        if not (closed := value_end.search(text, place.end())):
            raise ValueError(f"the value of {place[1]} is not closed")
        pairs.append((place[1], text[place.end() : closed.start()]))
        place = _expect(follows, text, closed.end())
    arguments = _unique(pairs)
    missing = set(parameters.get(named[1], ())) - set(arguments)
    for key, value in pairs:  # with its closing tag left out, it would swallow the next argument or call
        holds_argument = missing & set(re.findall(tags.key, value)) or (
            missing and re.search(tags.remains, value)
        )
        if holds_argument or re.search(rf"{tags.end}\s*{tags.start}\s*{tags.key}", value):
            raise ValueError(f"the value of {key} is not closed")
    return {"name": named[1], "arguments": arguments}, place.end()
