"""Responses into unpadded rows, each prompt once, in rounds of one row per rank. Runs without torch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from pepo_rl.model.masks import joined
from pepo_rl.records import Family, Ids, Member, PackedRow

PAIRS_PER_TOKEN = 8192  # query-key pairs that cost as much as one token's linear layers, near 1B parameters
WORTH_MOVING = 0.9  # a move between two rows may repeat a prompt, so it must cut the slower one to this share


class _Load(NamedTuple):
    tokens: int
    cost: float


def pack(families: Sequence[Family], max_tokens: int, ranks: int) -> list[list[PackedRow]]:
    """Rounds of `ranks` rows. Only a lone response with its prompt ever exceeds `max_tokens`."""
    if any(len(ids) == 0 for family in families for ids in (family.prompt_ids, *family.responses)):
        raise ValueError("every prompt and every response needs at least one token")
    pieces = [piece for index in range(len(families)) for piece in _split(families, index, max_tokens)]
    rows = _deal(families, pieces, max_tokens, ranks)
    rows.sort(key=lambda row: -_load(families, row).cost)  # a round lasts as long as its slowest row
    rounds = [rows[start : start + ranks] for start in range(0, len(rows), ranks)]
    return [[_lay_out(families, row) for row in _level(families, rows, max_tokens)] for rows in rounds]


def filler_row() -> PackedRow:
    """What an idle rank runs, so that it joins every collective of the round."""
    none, zeros = _ids([]), _ids([0, 0])
    return PackedRow((), none, zeros, _ids([0, 1]), _ids([(2, 0, 0)]), none, none)


def _load(families: Sequence[Family], members: Iterable[Member]) -> _Load:
    tokens, pairs, seen = 0, 0.0, set()
    for family, response in members:
        prompt, fed = len(families[family].prompt_ids), len(families[family].responses[response]) - 1
        if family not in seen:
            seen.add(family)
            tokens, pairs = tokens + prompt, pairs + prompt**2 / 2
        tokens, pairs = tokens + fed, pairs + fed * (prompt + fed / 2)
    return _Load(tokens, tokens + pairs / PAIRS_PER_TOKEN)


def _longest_first(families: Sequence[Family], members: Iterable[Member]) -> list[Member]:
    return sorted(members, key=lambda member: -len(families[member[0]].responses[member[1]]))


def _split(families: Sequence[Family], index: int, max_tokens: int) -> list[list[Member]]:
    """One family in few pieces that each fit in a row."""
    pieces: list[list[Member]] = []
    for member in _longest_first(families, [(index, i) for i in range(len(families[index].responses))]):
        for piece in pieces:
            if _load(families, [*piece, member]).tokens <= max_tokens:
                piece.append(member)
                break
        else:
            pieces.append([member])
    return pieces


def _deal(
    families: Sequence[Family], pieces: list[list[Member]], max_tokens: int, ranks: int
) -> list[list[Member]]:
    """The largest piece goes to the cheapest row with room; rounds are added until all pieces fit."""
    loaded = sorted(((_load(families, piece), piece) for piece in pieces), reverse=True)
    rounds = math.ceil(sum(min(load.tokens, max_tokens) for load, _ in loaded) / (max_tokens * ranks))
    while True:
        rows: list[list[Member]] = [[] for _ in range(rounds * ranks)]
        tokens, costs = np.zeros((2, len(rows)))
        for load, piece in loaded:
            has_room = (tokens + load.tokens <= max_tokens) | (tokens == 0)
            if not has_room.any():
                break
            row = int(np.where(has_room, costs, np.inf).argmin())
            rows[row] += piece
            tokens[row] += load.tokens
            costs[row] += load.cost
        else:
            return rows
        rounds = min(rounds + 1 + rounds // 32, math.ceil(len(pieces) / ranks))


def _level(families: Sequence[Family], rows: list[list[Member]], max_tokens: int) -> list[list[Member]]:
    """Moves responses of one family from a round's slowest row to its fastest, while that clearly pays."""

    def cost(row: list[Member]) -> float:
        return _load(families, row).cost

    def shift(slow: list[Member], fast: list[Member], family: int) -> list[list[Member]]:
        for member in _longest_first(families, [member for member in slow if member[0] == family]):
            grown = _load(families, [*fast, member])
            if grown.tokens <= max_tokens and grown.cost < cost(slow):
                slow, fast = [other for other in slow if other != member], [*fast, member]
        return [slow, fast]

    while len(rows) > 1:
        fast, *others, slow = sorted(rows, key=cost)
        moves = (shift(slow, fast, family) for family in sorted({family for family, _ in slow}))
        best = min(moves, key=lambda pair: max(map(cost, pair)))
        if max(map(cost, best)) > WORTH_MOVING * cost(slow):
            break
        rows = [*best, *others]
    return rows


def _lay_out(families: Sequence[Family], members: list[Member]) -> PackedRow:
    if not members:
        return filler_row()
    members = sorted(members)
    fed, positions, segments, targets, predictors = [], [], [], [], []
    end = 0
    for index, siblings in groupby(members, key=lambda member: member[0]):
        family = families[index]
        start, prompt = end, len(family.prompt_ids)
        fed.append(family.prompt_ids)
        positions.append(np.arange(prompt))
        segments.append((prompt, 0, 0))
        end += prompt
        for _, response in siblings:
            ids = family.responses[response]
            steps = np.arange(len(ids) - 1)
            fed.append(ids[:-1])
            positions.append(prompt + steps)
            if len(steps):
                segments.append((len(steps), start, prompt))
            targets.append(ids)
            predictors.append(np.append(start + prompt - 1, end + steps))
            end += len(steps)
    return PackedRow(
        members=tuple(members),
        lengths=_ids([len(ids) for ids in targets]),
        input_ids=_ids(np.concatenate(fed)),
        positions=_ids(np.concatenate(positions)),
        segments=_ids(segments),
        targets=_ids(np.concatenate(targets)),
        predictors=_ids(np.concatenate(predictors)),
        mask=joined([families[f].masks[r] for f, r in members if families[f].masks]),
    )


def _ids(values: object) -> Ids:
    return np.asarray(values, dtype=np.int32)
