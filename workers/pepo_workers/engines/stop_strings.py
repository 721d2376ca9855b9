"""Tells both engines when a token completes one of `rollout.stop`."""

from collections.abc import Sequence
from pathlib import Path

from pepo_rl.model.files import ModelFiles
from pepo_rl.model.token_text import speller
from pepo_workers.specs import EngineSpec


class StopStrings:
    """It compares bytes, as a token may hold part of a character. Most tokens cost one look-up."""

    def __init__(self, spec: EngineSpec) -> None:
        self._strings = [string.encode() for string in spec.stop_strings]
        self._last_bytes = {string[-1] for string in self._strings}
        if self._strings:
            tokenizer = ModelFiles(Path(spec.path)).tokenizer
            spell, known = speller(tokenizer), set(tokenizer.get_vocab().values())
            # An LM head is padded with ids that have no text, which `spell` would describe.
            self._spell = lambda token: spell(token) if token in known else b""
            self._longest = max(map(len, self._strings))

    def completed(self, earlier: Sequence[int], new: Sequence[int]) -> int | None:
        """How many of the `new` tokens it takes to complete one, after the response's `earlier` tokens."""
        for count, token in enumerate(new if self._strings else (), 1):
            if not self._last_bytes.isdisjoint(self._spell(token)):
                tail = b"".join(map(self._spell, [*earlier[-self._longest :], *new[:count]]))
                if any(string in tail for string in self._strings):
                    return count
        return None
