"""A step's rollouts as a Parquet file, one row each."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pepo_rl.errors import UserError
from pepo_rl.records import CreditedGroup, Episode, Floats, Rollout
from pepo_rl.runs.files import replacing

SCHEMA = pa.schema(
    {
        "group": pa.int32(),
        "sample": pa.int32(),
        "update": pa.int32(),
        "source": pa.string(),
        "problem_id": pa.string(),
        "prompt_ids": pa.list_(pa.int32()),
        "response_ids": pa.list_(pa.int32()),
        "response": pa.string(),
        "logprobs": pa.list_(pa.float32()),
        "entropies": pa.list_(pa.float32()),
        "finish_reason": pa.string(),
        "policy_version": pa.int32(),
        "status": pa.string(),
        "detail": pa.string(),
        "score": pa.float64(),
        "reward": pa.float64(),
        "advantage": pa.float64(),
        "token_advantages": pa.list_(pa.float32()),
        "parts": pa.map_(pa.string(), pa.float64()),
        "success_part": pa.string(),
        "sampled": pa.list_(pa.bool_()),
        "tool_calls": pa.int32(),
        "tool_errors": pa.int32(),
        "answer": pa.string(),
        "success_above": pa.float64(),
    }
)
_OPTIONAL = set(SCHEMA.names[SCHEMA.names.index("parts") :])  # the first release did not write them
_PER_TOKEN = ("logprobs", "entropies", "token_advantages")


@dataclass(frozen=True, eq=False)
class SavedRollout:
    rollout: Rollout
    update: int
    advantage: float
    token_advantages: Floats


def write_rollouts(path: Path, groups: Sequence[CreditedGroup]) -> None:
    rows = [
        _spread(vars(rollout) | {"update": group.update, "advantage": advantage, "token_advantages": credit})
        | {"answer": group.prompt.problem.answer}
        for group in groups
        for rollout, advantage, credit in zip(
            group.rollouts, group.advantages, group.token_advantages, strict=True
        )
    ]
    with replacing(path) as draft:
        pq.write_table(pa.Table.from_pylist(rows, SCHEMA), draft, compression="zstd", use_dictionary=False)


def read_rollouts(path: Path) -> list[SavedRollout]:
    try:
        table = pq.ParquetFile(path).read()
        absent = _OPTIONAL - set(table.column_names)
        columns = {name: _values(table[name]) for name in SCHEMA.names if name not in absent}
    except (OSError, KeyError, pa.ArrowException) as error:
        raise UserError(f"{path} cannot be read as saved rollouts: {error}") from error
    rows = (
        _gathered(dict(zip(columns, cells, strict=True)), path)
        for cells in zip(*columns.values(), strict=True)
    )
    return [
        SavedRollout(
            Rollout(**{field.name: row[field.name] for field in fields(Rollout) if field.name in row}),
            row["update"],
            row["advantage"],
            row["token_advantages"],
        )
        for row in rows
    ]


def _spread(row: dict[str, Any]) -> dict[str, Any]:
    """A file holds the whole episode, with zeros for the tokens that were not sampled."""
    if not (episode := row["episode"]):
        return row | {"sampled": np.ones(len(row["response_ids"]), bool)}
    for name in _PER_TOKEN:
        values, row[name] = row[name], np.zeros(len(episode.ids), np.float32)
        row[name][episode.sampled] = values
    return row | vars(episode) | {"response_ids": episode.ids}


def _gathered(row: dict[str, Any], path: Path) -> dict[str, Any]:
    if row.get("tool_calls") is None:
        return row
    if any(len(row[name]) != len(row["sampled"]) for name in ("response_ids", *_PER_TOKEN)):
        raise UserError(f"{path} is damaged: an episode's tokens and their numbers differ in count")
    episode = Episode(row["response_ids"], row["sampled"], row["tool_calls"], row["tool_errors"])
    return (
        row
        | {name: row[name][episode.sampled] for name in ("response_ids", *_PER_TOKEN)}
        | {"episode": episode}
    )


def _values(column: pa.ChunkedArray) -> list[Any]:
    if not pa.types.is_list(column.type):
        return column.to_pylist(maps_as_pydicts="strict")
    lists = column.combine_chunks()
    return np.split(lists.values.to_numpy(zero_copy_only=False), lists.offsets.to_numpy()[1:-1])[: len(lists)]
