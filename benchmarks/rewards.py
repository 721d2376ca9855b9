"""Rewards that are as good as a coin, so that a benchmark decides which groups have a gradient."""

import random
from typing import Any


def parity(response: str, problem: Any) -> float:
    return sum(response.encode()) % 2


def coin(response: str, problem: Any) -> float:
    """For a random model, whose tokens have no text. A problem whose `flat` is true always scores 0."""
    return 0 if problem.flat else random.randrange(2)
