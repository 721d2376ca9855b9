"""A step's saved rollouts, one problem at a time, in the form that the page's script unpacks."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from pepo_rl.model.token_text import token_texts
from pepo_rl.page.markup import deflated
from pepo_rl.records import deciding_score
from pepo_rl.system.terminal import printable

_WITH_SIGNAL_FIRST = 3
_LONGEST_LABEL = 200


@dataclass(frozen=True)
class Problem:
    group: int
    id: str
    source: str
    reward: float | None  # the mean of all its responses that have one, shown or not
    signal: bool
    responses: int
    shown: int
    packed: str  # its prompt and responses as JSON, deflated, in base64


class StepFile:
    """Reads a few rows at a time, so a step is never in memory whole."""

    def __init__(self, path: Path) -> None:
        self._file = pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)
        light = self._file.read(["group", "advantage"], use_threads=False).to_pydict()
        self.problems = len(set(light["group"]))
        with_signal = (group for group, a in zip(light["group"], light["advantage"], strict=True) if a)
        self._first = list(dict.fromkeys(with_signal))[:_WITH_SIGNAL_FIRST]

    def groups(self) -> Iterator[list[pa.RecordBatch]]:
        """A few that were learnt from, as a small sample might hold none; then the rest, as drawn."""
        if self._first:
            for group, rows in self._scan():
                if group in self._first:
                    yield list(rows)
                if group == self._first[-1]:
                    break
        yield from (list(rows) for group, rows in self._scan() if group not in self._first)

    def _scan(self) -> Iterator[tuple[int, Iterator[pa.RecordBatch]]]:
        batches = self._file.iter_batches(batch_size=8, use_threads=False)
        rows = (batch.slice(row, 1) for batch in batches for row in range(len(batch)))
        return groupby(rows, lambda row: _value(row, "group"))


def pack(rows: Sequence[pa.RecordBatch], tokenizer: Tokenizer, shown: int) -> Problem:
    """The best response first. Where not all are `shown`, those of middling reward go."""
    ranked = sorted(rows, key=lambda row: -_value(row, "reward"))
    kept = ranked[: (shown + 1) // 2] + ranked[len(ranked) - shown // 2 :]
    prompt = printable("".join(token_texts(tokenizer, _value(rows[0], "prompt_ids"))))
    responses = ",".join(_json(_response(row, tokenizer)) for row in kept)  # one at a time, as they are large
    answer = _value(rows[0], "answer") if "answer" in rows[0].schema.names else None
    answer = answer and printable(answer[:_LONGEST_LABEL])
    content = f'{{"prompt":{_json(prompt)},"answer":{_json(answer)},"responses":[{responses}]}}'
    rewards = [_value(row, "reward") for row in rows if _value(row, "status") != "unscored"]
    return Problem(
        group=_value(rows[0], "group"),
        id=str(_value(rows[0], "problem_id"))[:_LONGEST_LABEL],
        source=str(_value(rows[0], "source"))[:_LONGEST_LABEL],
        reward=fmean(rewards) if rewards else None,
        signal=any(_value(row, "advantage") for row in rows),
        responses=len(rows),
        shown=shown,
        packed=deflated(content),
    )


def _response(row: pa.RecordBatch, tokenizer: Tokenizer) -> dict[str, Any]:
    plain = ("sample", "reward", "score", "advantage", "status", "finish_reason")
    per_token = {
        "tokens": [printable(text) for text in token_texts(tokenizer, _value(row, "response_ids"))],
        "entropies": np.round(_value(row, "entropies"), 4).tolist(),
        "logprobs": np.round(_value(row, "logprobs"), 3).tolist(),
        "advantages": [float(f"{value:.4g}") for value in _value(row, "token_advantages")],
    }
    if len({len(values) for values in per_token.values()}) > 1:
        raise ValueError("a response's tokens and their numbers differ in count")
    return (
        {name: _value(row, name) for name in plain}
        | _by_turn(per_token, row)
        | {
            "detail": printable(_value(row, "detail") or "") if "detail" in row.schema.names else "",
            **_scores(row),
            "text": "" if tokenizer.get_vocab_size(False) else printable(_value(row, "response")),
        }
    )


def _by_turn(per_token: dict[str, list[Any]], row: pa.RecordBatch) -> dict[str, Any]:
    """The sampled tokens alone, as credit saw them, and the text that was put before each later turn."""
    if "tool_calls" not in row.schema.names or _value(row, "tool_calls") is None:
        return per_token
    sampled, place = _value(row, "sampled"), 0
    inserted: dict[int, str] = defaultdict(str)
    for text, own in zip(per_token["tokens"], sampled, strict=True):
        if own:
            place += 1
        else:
            inserted[place] += text
    kept = {name: list(compress(values, sampled)) for name, values in per_token.items()}
    return kept | {"inserted": inserted, "tool_errors": _value(row, "tool_errors")}


def _scores(row: pa.RecordBatch) -> dict[str, Any]:
    """Its parts, and what tells whether it is a success."""
    parts, decider, above = (
        _value(row, name) if name in row.schema.names else None
        for name in ("parts", "success_part", "success_above")
    )
    return {
        "parts": [(printable(name)[:_LONGEST_LABEL], value) for name, value in parts or ()],
        "deciding": deciding_score(_value(row, "status"), _value(row, "score"), dict(parts or ()), decider),
        "success_above": above or 0,
    }


def _value(row: pa.RecordBatch, column: str) -> Any:
    return row[column][0].as_py()


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
