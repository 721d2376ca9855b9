"""Puts data in the page so that it stays data."""

import base64
import json
import zlib
from dataclasses import asdict, is_dataclass
from typing import Any

from pepo_rl.system.terminal import printable


def embedded(value: Any) -> str:
    """One line of ASCII JSON that cannot end its script element, with control characters spelt out."""
    return json.dumps(_spelt(value), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c") + "\n"


def deflated(text: str) -> str:
    """As the page's `unpacked` reads it."""
    return base64.b64encode(zlib.compress(text.encode(), 4)).decode()


def _spelt(value: Any) -> Any:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, list | tuple):
        return [_spelt(item) for item in value]
    if isinstance(value, dict):
        return {key: _spelt(item) for key, item in value.items()}
    return _spelt(asdict(value)) if is_dataclass(value) and not isinstance(value, type) else value
