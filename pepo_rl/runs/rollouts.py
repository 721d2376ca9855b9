"""A step's rollouts as a Parquet file, one row each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pepo_rl.errors import UserError
from pepo_rl.records import CreditedGroup, Episode, Floats, Rollout
from pepo_rl.runs.files import replacing
from pepo_rl.runs.migrations import LATER_COLUMNS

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
        "teacher_logprobs": pa.list_(pa.float32()),
        "policy_versions": pa.list_(pa.int32()),
    }
)
_PER_TOKEN = ("logprobs", "entropies", "token_advantages", "teacher_logprobs", "policy_versions")


@dataclass(frozen=True, eq=False)
class SavedRollout:
    rollout: Rollout
    update: int
    advantage: float
    token_advantages: Floats
    answer: str | None = None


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
    return list(iter_rollouts(path))


def iter_rollouts(path: Path) -> Iterator[SavedRollout]:
    """It reads a few rows at a time, so a step need not be in memory whole."""
    with _reading(path) as file:
        present = [
            name for name in SCHEMA.names if name in file.schema_arrow.names or name not in LATER_COLUMNS
        ]
        for batch in file.iter_batches(batch_size=8, use_threads=False):
            for cells in zip(*(_values(batch[name]) for name in present), strict=True):
                row = _gathered(LATER_COLUMNS | dict(zip(present, cells, strict=True)), path)
                rollout = Rollout(
                    **{field.name: row[field.name] for field in fields(Rollout) if field.name in row}
                )
                yield SavedRollout(
                    rollout, row["update"], row["advantage"], row["token_advantages"], row["answer"]
                )


def groups_with_signal(path: Path) -> dict[int, bool]:
    """For each group, whether any of its advantages is not 0. It reads no tokens."""
    signal: dict[int, bool] = {}
    with _reading(path) as file:
        for row in file.read(["group", "advantage"], use_threads=False).to_pylist():
            signal[row["group"]] = signal.get(row["group"]) or bool(row["advantage"])
    return signal


@contextmanager
def _reading(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            yield file
    except (OSError, KeyError, pa.ArrowException) as error:
        raise UserError(f"{path} cannot be read as saved rollouts: {error}") from error


def _per_token(row: dict[str, Any]) -> list[str]:
    return [name for name in _PER_TOKEN if name not in LATER_COLUMNS or row[name] is not None]


def _spread(row: dict[str, Any]) -> dict[str, Any]:
    """A file holds the whole episode, with zeros for the tokens that were not sampled."""
    if not (episode := row["episode"]):
        return row | {"sampled": np.ones(len(row["response_ids"]), bool)}
    for name in _per_token(row):
        values, row[name] = row[name], np.zeros(len(episode.ids), row[name].dtype)
        row[name][episode.sampled] = values
    return row | vars(episode) | {"response_ids": episode.ids}


def _gathered(row: dict[str, Any], path: Path) -> dict[str, Any]:
    is_episode, row["parts"] = row["tool_calls"] is not None, row["parts"] or {}
    if (
        len({np.size(row[name]) for name in ("response_ids", *_per_token(row), *["sampled"] * is_episode)})
        > 1
    ):
        raise UserError(f"{path} is damaged: a response's tokens and their numbers differ in count")
    if not is_episode:
        return row
    episode = Episode(row["response_ids"], row["sampled"], row["tool_calls"], row["tool_errors"])
    return (
        row
        | {name: row[name][episode.sampled] for name in ("response_ids", *_per_token(row))}
        | {"episode": episode}
    )


def _values(column: pa.Array) -> list[Any]:
    if not pa.types.is_list(column.type):
        return column.to_pylist(maps_as_pydicts="strict")
    values, ends = column.values.to_numpy(zero_copy_only=False), column.offsets.to_pylist()
    spans = zip(pairwise(ends), column.is_valid().to_pylist(), strict=True)
    return [values[start:end] if valid else None for (start, end), valid in spans]
