"""Tokens as text for people to read. It needs neither torch nor transformers, and never the network."""

import codecs
import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, SupportsInt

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
