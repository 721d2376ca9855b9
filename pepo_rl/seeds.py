"""Randomness as a function of the run's seed and a place in the run."""

import hashlib


def derive_seed(*place: int | str) -> int:
    """63 bits, the most that vLLM takes. Neighbouring places get unrelated streams."""
    digest = hashlib.blake2b(repr(place).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
