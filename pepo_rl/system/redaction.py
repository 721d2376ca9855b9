"""Keeps this process's tokens out of what it prints and saves. Libraries quote them in their errors."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY", "RAY_AUTH_TOKEN")
_SHORTEST = 8  # a placeholder such as "none" is no secret, and would match ordinary words

_known: set[str] = set()  # a job's own Ray token leaves the environment before its error is reported


def redacted(value: Any) -> Any:
    """Text, or dicts and lists that hold text, with *** in place of each token."""
    _known.update(word for source in _sources() for word in source.split() if len(word) >= _SHORTEST)
    return _without(value, sorted(_known, key=len, reverse=True))


def _sources() -> list[str]:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    files = [
        os.environ.get("HF_TOKEN_PATH", os.environ.get("HF_HOME", f"{cache}/huggingface") + "/token"),
        os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token"),
    ]
    sources = [os.environ.get(name, "") for name in _VARIABLES]
    for file in files:
        with suppress(OSError, ValueError):
            sources.append(Path(os.path.expanduser(file)).read_text())
    return sources


def _without(value: Any, tokens: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _without(item, tokens) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(item, tokens) for item in value]
    for token in tokens if isinstance(value, str) else ():
        value = value.replace(token, "***")
    return value
