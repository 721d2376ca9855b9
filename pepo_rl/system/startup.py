"""Shortens a process's start and end."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """torch and transformers make millions of objects that live for ever. Searching them for garbage, as they
    are imported and again at exit, takes a third of a small job's time.
    """
    atexit.register(gc.freeze)
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
