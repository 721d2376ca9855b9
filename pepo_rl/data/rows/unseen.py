"""Finds what a row gives for the model to see, and its prompt does not show: a picture, tools, a table."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

from pepo_rl.cells import Row, as_typed, parsed, plain_name
from pepo_rl.data.rows.columns import MEDIA_PART, Messages

_MEDIA_COLUMN = re.compile(
    r"(\w+_)?(image|img|picture|pic|photo|figure|diagram|screenshot|audio|video)s?"
    r"(_?\d+|_(url|path|file|filename|bytes|base64|data)s?)?"
)
_NEEDED = re.compile(r"(image|img|picture|photo|audio|video)s?(_?\d+|_id|_name|_path|_url)?")
_MEDIA_TEXT = re.compile(
    r"\.(png|jpe?g|gif|webp|bmp|tiff?|svg|pdf|wav|mp[34]|flac|webm)\b|^(https?://|data:)|^[\w+/]{200}", re.I
)
_LINKED = re.compile(
    r"!\[[^\]\n]{0,200}\]\((https?://|data:|[^\s()]{1,200}\.(png|jpe?g))|<img [^<>]{0,200}src="
)
_TEXTS = ("table", "documents")
_BLANK = ("no", "false", "0", "", "none", "null", "nan", "n/a", "[]", "{}")


class Flaw(NamedTuple):
    """Why a row is not trained on."""

    kind: str  # of finding
    cause: str  # it names the column


def unseen(row: Row, messages: Messages, column: str, reward: str, offered: Collection[str]) -> Flaw | None:
    """`column` is the prompt's, and `offered` are the names of the run's tools."""
    text = "\n".join([message["content"] for message in messages])
    if reward == "math" and ("![" in text or "<img" in text) and _LINKED.search(text):
        return _picture(column or "data.prompt_template")
    if flaw := _in_cells(row, text, offered):
        return flaw
    for message in row[column] if isinstance(row.get(column), list) else ():
        parts = message.get("content") if isinstance(message.get("content"), list) else ()
        if any(MEDIA_PART.search(str(part.get("type"))) for part in parts):
            return _picture(column)
        if flaw := _in_cells(message, text, offered, column):
            return flaw
    return None


def unread(row: Row, messages: Messages, *, chosen: bool) -> Flaw | None:
    """Where none of the user's code reads a row, these columns can only be meant for the model.

    `chosen` is whether the user has said what the prompt is.
    """
    for key in _for_the_model(tuple(row)):
        cell = (as_typed(row[key]) or "") if row[key] else ""
        if cell.casefold() in _BLANK or any(cell in message["content"] for message in messages):
            continue
        if plain_name(key) not in _TEXTS:
            if isinstance(parsed(row[key]), str | int):
                return _picture(key)
        elif not chosen:
            remedy = "add it with data.prompt_template, or name the whole prompt with data.prompt_column"
            return Flaw("unseen_text", f"{key!r}; {remedy}")
    return None


@lru_cache(maxsize=256)
def _for_the_model(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if plain_name(key) in _TEXTS or _NEEDED.fullmatch(plain_name(key))]


def _in_cells(row: Row, text: str, offered: Collection[str], within: str = "") -> Flaw | None:
    media, tools = _candidates(tuple(row))
    for key, cell in row.items():
        # The Image and Audio features of `datasets` are stored so, under any name.
        stored = isinstance(cell, dict) and cell.keys() == {"bytes", "path"}
        if (stored or key in media) and _is_media(parsed(cell)):
            return _picture(within or key)
    for key in tools:
        if missing := _missing_tools(key, row[key], text, offered):
            return Flaw(
                "own_tools",
                f"{within or key!r} has the tool {missing[0][:40]!r}; offer it in rollout.tools, or drop it",
            )
    return None


@lru_cache(maxsize=256)
def _candidates(keys: tuple[str, ...]) -> tuple[set[str], list[str]]:
    media = {key for key in keys if _MEDIA_COLUMN.fullmatch(plain_name(key))}
    return media, [key for key in keys if plain_name(key) in ("tools", "functions", "available_tools")]


def _picture(column: str) -> Flaw:
    return Flaw("pictures", f"{column!r} holds it, and only text is sent to the model")


def _is_media(value: Any) -> bool:
    """A file, its name or its address. Other text, such as a container image's name, is none."""
    if isinstance(value, dict | list):
        return any(map(_is_media, value.values() if isinstance(value, dict) else value))
    return (
        bool(_MEDIA_TEXT.search(value[:2000]))
        if isinstance(value, str)
        else bool(isinstance(value, bytes) and value)
    )


def _missing_tools(column: str, cell: Any, text: str, offered: Collection[str]) -> list[str]:
    """Those that the run does not offer, and the prompt does not describe."""
    if isinstance(cell, str) and (cell.strip().casefold() in _BLANK or cell.strip() in text):
        return []
    listed, missing = parsed(cell.strip() if isinstance(cell, str) else cell), []
    for tool in map(parsed, listed if isinstance(listed, list) else [listed]):
        if isinstance(tool, dict):
            schema = tool["function"] if isinstance(tool.get("function"), dict) else tool
            name = str(schema.get("name") or schema.get("type") or next(iter(schema), ""))
            if not (name in text and str(schema.get("description") or "\0") in text):
                missing.append(name)
        elif isinstance(tool, str) and plain_name(column) != "functions":  # those may be a problem's own
            missing.append(tool)
    return [name for name in missing if name and name not in offered]
