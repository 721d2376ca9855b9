"""Which problems a step trains on: a pure function of the seed and the step."""

import random
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray


class Draws:
    """Each pool is read in shuffled epochs of its own, and gives its weight's share of every step."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int) -> None:
        self._sizes, self._starts = list(sizes), [0, *accumulate(sizes)]
        exact = [Fraction(weight) for weight in weights]
        self._shares = [weight / sum(exact[at:]) for at, weight in enumerate(exact)]  # of what is left
        self._seed = seed % 2**64
        self._orders: dict[int, tuple[tuple[int, int], NDArray[np.intp]]] = {}  # each pool's latest

    def indices(self, step: int, count: int, refill: int = 0) -> list[int]:
        assert step >= 1 and count >= 0 and refill >= 0
        drawn = []
        for pool, size in enumerate(self._sizes):
            places = range(self._taken(pool, (step - 1) * count), self._taken(pool, step * count))
            picks = [int(self._order(pool, place // size, count)[place % size]) for place in places]
            if refill:
                picks = self._refill(pool, picks, step, count, refill)
            drawn += [self._starts[pool] + pick for pick in picks]
        # Updates take consecutive prompts, and each should see the whole mix.
        return [drawn[at] for at in self._shuffle(len(drawn), 0, step, refill)]

    def quotas(self, step: int, count: int) -> list[tuple[range, int]]:
        """The problems of each pool that has a part in this step, and how many that is."""
        quotas = [
            (range(*ends), self._taken(pool, step * count) - self._taken(pool, (step - 1) * count))
            for pool, ends in enumerate(pairwise(self._starts))
        ]
        return [own for own in quotas if own[1]]

    def _taken(self, pool: int, total: int) -> int:
        """How many of the first `total` draws fall to this pool. It never decreases as `total` grows."""
        for share in self._shares[:pool]:
            total -= int(total * share + Fraction(1, 2))
        return int(total * self._shares[pool] + Fraction(1, 2))

    def _order(self, pool: int, epoch: int, count: int) -> NDArray[np.intp]:
        if pool not in self._orders or self._orders[pool][0] != (epoch, count):
            self._orders[pool] = (epoch, count), self._new_order(pool, epoch, count)
        return self._orders[pool][1]

    def _new_order(self, pool: int, epoch: int, count: int) -> NDArray[np.intp]:
        size = self._sizes[pool]
        # In a pool of under two steps, an epoch's head and tail overlap; one order, repeated, cannot clash.
        if epoch == 0 or size < 2 * (self._taken(pool, count) + 2 * pool + (len(self._sizes) > 1)):
            return self._shuffle(size, 1, pool, 0)
        order = self._shuffle(size, 1, pool, epoch)
        # The step that spans the epoch's start takes the first problems that it has not just had.
        start = epoch * size
        steps = range(2 * (start + len(self._sizes)) * self._rarity(pool) + 2)
        step = bisect_left(steps, start, key=lambda step: self._taken(pool, step * count))
        before, after = start - self._taken(pool, (step - 1) * count), self._taken(pool, step * count) - start
        head = order[: before + after]
        clashes = np.isin(head, self._shuffle(size, 1, pool, epoch - 1)[size - before :])
        moved = np.flatnonzero(~clashes)[:after]
        head[:] = np.concatenate([head[moved], np.delete(head, moved)])
        return order

    def _rarity(self, pool: int) -> int:
        """The pool gets at least one of every this many draws."""
        share = self._shares[pool]
        for earlier in self._shares[:pool]:
            share *= 1 - earlier
        return int(1 / share) + 1

    def _refill(self, pool: int, picks: list[int], step: int, count: int, refill: int) -> list[int]:
        """Random problems that the step's earlier rounds lacked, while there are any. No epoch advances."""
        size, used = self._sizes[pool], set(picks)
        chance = random.Random(f"{self._seed} {pool} {step}")
        for turn in range(step, step + refill):
            wanted = self._taken(pool, (turn + 1) * count) - self._taken(pool, turn * count)
            sample = chance.sample(range(size), min(size, wanted + len(used)))
            sample.sort(key=used.__contains__)
            picks = [sample[at % len(sample)] for at in range(wanted)]
            used.update(picks)
        return picks

    def _shuffle(self, size: int, *key: int) -> NDArray[np.intp]:
        # NumPy keeps a bit generator's stream the same across versions, but not `permutation`'s.
        bits = np.random.PCG64(np.random.SeedSequence(self._seed, spawn_key=key))
        return np.argsort(bits.random_raw(size), kind="stable")
