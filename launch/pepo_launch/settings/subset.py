"""Settings for the commands that take only a few of the keys, and no recipe."""

from collections.abc import Sequence

from pepo_rl.config import Config
from pepo_rl.errors import UserError
from pepo_rl.settings.diff import open_key


def with_settings(base: Config, words: Sequence[str], keys: Sequence[str]) -> Config:
    """`base`, changed by `key=value` words that read as they do for `pepo train`."""
    for word in words:
        if "=" not in word or (open_key(key := word.partition("=")[0]) or key) not in keys:
            raise UserError(f"{word!r} is not key=value with one of the keys {', '.join(keys)}")
    if not words:
        return base
    from pepo_launch.settings.compose import (
        overridden,  # Hydra takes longer to import than a small file to read
    )

    return overridden(base, words)
