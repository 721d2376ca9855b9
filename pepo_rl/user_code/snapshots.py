"""Copies an object of the user's for another process."""

import pickle
from contextlib import suppress
from typing import Any

import cloudpickle


def snapshot(instance: Any) -> bytes:
    """Its class, and those of its attributes that can be pickled: not a connection, say."""
    attributes = {}
    for name in (*getattr(instance, "__dict__", ()), *getattr(instance, "__slots__", ())):
        with suppress(Exception):  # each kind of object refuses in its own way
            attributes[name] = cloudpickle.dumps(getattr(instance, name))
    return cloudpickle.dumps((type(instance), attributes))


def restored(saved: bytes) -> Any:
    kind, attributes = pickle.loads(saved)
    instance = object.__new__(kind)
    for name, value in attributes.items():
        with suppress(Exception):
            object.__setattr__(instance, name, pickle.loads(value))
    return instance
