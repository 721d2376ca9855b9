"""Tokens as text for people to read. It needs neither torch nor transformers, and never the network."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, SupportsInt

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

from pepo_rl.errors import UserError
from pepo_rl.runs.folder import RunFolder

_FILE = "tokenizer.json"
# Byte-level BPE spells a visible Latin-1 byte as itself, and the other bytes, in order, from U+0100 up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


def token_texts(tokenizer: Any, ids: Iterable[SupportsInt]) -> list[str]:
    """One string per token, special ones too. `tokenizer` is from `tokenizers` or from transformers.

    A character split over several tokens belongs to the last of them, so the others may be empty. Bytes that
    form no character read as U+FFFD, and an id that the tokenizer lacks (heads are padded) as `<id 50000>`.
    """
    spell = speller(tokenizer)
    pieces = [spell(int(token)) for token in ids]
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [
        decoder.decode(piece, final=not (following and 0x80 <= following[0] < 0xC0))
        for piece, following in zip(pieces, [*pieces[1:], b""], strict=False)
    ]


def run_tokenizer(folder: RunFolder) -> Tokenizer:
    """The run's own copy, or else that of its final model or of the model that it began from."""
    for path in _tokenizer_files(folder):
        if path.is_file():
            try:
                return Tokenizer.from_file(str(path))
            except Exception as error:  # tokenizers raises a bare Exception
                raise UserError(f"{path} cannot be read as a tokenizer: {error}") from error
    raise UserError(f"{folder.path} has no tokenizer/{_FILE}, and its model is not on this machine")


def _tokenizer_files(folder: RunFolder) -> Iterator[Path]:
    yield folder.tokenizer / _FILE
    yield folder.model / _FILE
    model = folder.settings().get("model")
    if isinstance(model, dict) and isinstance(name := model.get("path"), str):
        yield Path(name).expanduser() / _FILE
        try:
            cached = try_to_load_from_cache(name, _FILE)
        except ValueError:  # a folder's name, and no hub id
            return
        if isinstance(cached, str):
            yield Path(cached)


def speller(tokenizer: Any) -> Callable[[int], bytes]:
    """Gives a token's bytes."""
    tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
    decode = tokenizer.decoder.decode if tokenizer.decoder else " ".join
    byte_level, byte_fallback = decode(["a", "Ġ", "a"]) == "a a", decode(["<0x41>"]) == "A"
    added = tokenizer.get_added_tokens_decoder()

    @cache
    def spell(index: int) -> bytes:
        token = tokenizer.id_to_token(index) if 0 <= index < 2**32 else None
        if token is None:
            return f"<id {index}>".encode()
        if byte_fallback and re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        if index in added:
            return added[index].content.encode()
        if byte_level and all(char in _BYTE_OF for char in token):
            return bytes(_BYTE_OF[char] for char in token)
        return decode(["a", token])[1:].encode()  # alone, a token would lose its leading space

    return spell
