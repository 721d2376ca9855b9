"""Keeps text from users and models from acting on the terminal, and a closed one from ending a run."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, other than tabs and line ends, as escapes."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@contextmanager
def even_if_unheard() -> Iterator[None]:
    """For messages on standard error. Ctrl-C also ends a `| tee`, while the run has yet to save."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
