"""Tells whether two rows are the same problem, to keep training and evaluation apart.

The question decides, unless it is a task's one prompt, such as "Guess my number". Then the row's secret does.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from pepo_rl.cells import plain_name
from pepo_rl.data.problems import Entry
from pepo_rl.data.rows.columns import Messages, comparable, find_id

Facts = NDArray[np.void]
Hashes = NDArray[np.int64]

LEVELS = ("question", "answer", "secret", "own_id")  # each hash covers those before it
_FEWEST_SECRETS = 3  # two answers to one question are more often two spellings, or a mistake
_BOOKKEEPING = ("split", "index", "column_1", "__index_level_0__")
# The wording that DAPO and verl put round a question, which must not hide its overlap with a benchmark.
_OPENING = re.compile(r"solvethefollowingmathproblemstepbystep\..{0,200}?istheanswertotheproblem\.")
_CLOSINGS = ("remembertoputyouransweron", "let'sthinkstepbystep", "pleasereasonstepbystep")


def hash_of(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True)


def level_hashes(entry: Entry, all_columns: bool) -> tuple[int, ...]:
    """One for each of LEVELS. `all_columns` is whether the user's code may read the other columns."""
    question, typed = _question(entry.question), entry.problem.answer
    answer = hash_of(f"{question} {typed and comparable(typed)!a}")
    if not all_columns:
        return question, answer, answer, answer
    cells = sorted((key, cell) for key, cell in entry.others.items() if not _is_bookkeeping(key))
    secret = hash_of(f"{answer} {cells!a}")
    return question, answer if typed else secret, secret, hash_of(f"{secret} {entry.problem.id!a}")


def identities(facts: Facts) -> Hashes:
    """For each problem, the first of its hashes that does not lump a task's problems together."""
    distinct = facts["question"][np.unique(facts["answer"], return_index=True)[1]]
    questions, answers = np.unique(distinct, return_counts=True)
    shared = np.isin(facts["question"], questions[answers >= _FEWEST_SECRETS])
    hashes = np.where(shared, facts["answer"], facts["question"])
    rows = np.bincount(facts["part"])[facts["part"]]
    for level, most in (("secret", rows // 5), ("own_id", rows // 2)):
        _, places, copies = np.unique(hashes, return_inverse=True, return_counts=True)
        hashes = np.where(copies[places] > np.maximum(most, _FEWEST_SECRETS - 1), facts[level], hashes)
    return hashes


def all_hashes(facts: Facts) -> Hashes:
    """[levels, problems]"""
    return np.stack([facts[level] for level in LEVELS])


def as_text(hashes: Hashes) -> list[str]:
    return [f"{value:016x}" for value in np.unique(hashes.astype(np.uint64)).tolist()]


def from_text(hashes: Iterable[str]) -> Hashes:
    return np.array([int(text, 16) for text in hashes], np.uint64).astype(np.int64)


@lru_cache(maxsize=256)
def _is_bookkeeping(column: str) -> bool:
    return plain_name(column) in _BOOKKEEPING or bool(find_id({column: "1"}))


def _question(messages: Messages) -> int:
    """Equal for one question in any spacing, case and well-known wording."""
    text = "".join([m["content"] for m in messages if m["role"] != "system"])
    text = "".join(text.casefold().replace(" ", "").split())  # a split at every space is slow
    if opening := _OPENING.match(text):
        text = text[opening.end() :]
    for closing in _CLOSINGS:
        if (start := text.find(closing, -120)) > 0:
            text = text[:start]
    return hash_of(text)
