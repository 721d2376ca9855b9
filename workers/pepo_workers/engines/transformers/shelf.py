"""Holds the caches of episodes between their turns."""

from collections.abc import Sequence

from torch import Tensor

Past = list[Tensor]  # each layer's keys, and then its values


class Shelf:
    """By the tokens that they cover. Past `budget` bytes, the oldest go."""

    def __init__(self, budget: float) -> None:
        self.budget, self._bytes = budget, 0
        self._held: dict[tuple[int, ...], Past] = {}

    def get(self, ids: Sequence[int]) -> Past:
        return self._held.get(tuple(ids), [])

    def put(self, ids: Sequence[int], past: Past) -> None:
        self._bytes += _size(past) - _size(self._held.pop(tuple(ids), []))
        if past:
            self._held[tuple(ids)] = past
        while self._bytes > self.budget:
            self._bytes -= _size(self._held.pop(next(iter(self._held))))

    def clear(self) -> None:
        self._held, self._bytes = {}, 0


def _size(past: Past) -> int:
    return sum(tensor.nbytes for tensor in past)
