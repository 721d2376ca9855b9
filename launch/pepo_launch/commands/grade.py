"""`pepo grade`: scores a file of responses, to audit a verifier before training on it."""

import argparse
import dataclasses
import json
import sys
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pepo_rl.data.columns import (
    ANSWER_COLUMNS,
    ID_COLUMNS,
    Row,
    as_typed,
    find_cells,
    find_prompt,
    read_answer,
)
from pepo_rl.data.rows import read_rows
from pepo_rl.errors import UserError
from pepo_rl.records import Problem, Prompt, Verdict
from pepo_rl.rewards.pool import RewardPool
from pepo_rl.rewards.settings import BUILT_IN, RewardConfig

_ROWS_AHEAD = 256  # keeps the workers busy without holding the whole file
_NO_IDS = np.zeros(0, np.int32)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pepo grade",
        description="Scores each row's response against its answer or tests, and prints one JSON line a row.",
    )
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="reward.* or data.answer_column")
    parser.add_argument("--reward", help="math (the default), code, file.py:name or module:name")
    parser.add_argument("--opens-reasoning", action="store_true", help="the chat template opened <think>")
    args = parser.parse_intermixed_args(argv)
    settings = dict(setting.partition("=")[::2] for setting in args.settings)
    answer_column = settings.pop("data.answer_column", None)
    config = _config(args.reward, settings)
    statuses: Counter[str] = Counter()
    total = 0.0
    with RewardPool(config) as pool:
        for prompt, verdict in _verdicts(pool, _read(args, config.spec, answer_column)):
            line = {"row": prompt.index, "id": prompt.problem.id, "reward": verdict.score}
            print(json.dumps(line | {"status": verdict.status, "detail": verdict.detail}), flush=True)
            statuses[verdict.status] += 1
            total += verdict.score
    if not statuses:
        raise UserError(f"{args.file} has no rows")
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    print(f"mean reward {total / statuses.total():.4f}: {counts}", file=sys.stderr)
    return 0


def _config(reward: str | None, settings: dict[str, str]) -> RewardConfig:
    config = OmegaConf.structured(RewardConfig)
    if reward is not None:
        if reward not in (*BUILT_IN, "custom") and ":" not in reward:
            raise UserError(f"--reward must be math, code, file.py:name or module:name, not {reward!r}")
        config.name, config.function = ("custom", reward) if ":" in reward else (reward, None)
    keys = {f"reward.{field.name}": field.name for field in dataclasses.fields(RewardConfig)}
    keys["reward"] = keys.pop("reward.name")
    for key, value in settings.items():
        if key not in keys:
            raise UserError(f"there is no setting {key!r}; there are {', '.join(keys)}, data.answer_column")
        try:
            config[keys[key]] = None if value == "null" else value
        except OmegaConfBaseException:
            raise UserError(f"{key} cannot be {value!r}") from None
    values: Any = OmegaConf.to_container(config)
    return RewardConfig(**values)


def _read(
    args: argparse.Namespace, spec: str, answer_column: str | None
) -> Iterator[tuple[Prompt, str, bool]]:
    expected = ["response", "answer", *filter(None, [answer_column])]
    for number, row in read_rows(args.file, expected=expected):
        try:
            responses = find_cells(row, (("response",),))
            if not responses:
                raise UserError(f"there is no response column, only {', '.join(map(str, row))}")
            response = responses[0].value
            if isinstance(response, list | dict):
                raise UserError("the response must be text, and one to a row")
            problem = _problem(row, number, spec, answer_column)
        except UserError as error:
            raise UserError(f"{args.file}, row {number}: {error}") from None
        prompt = Prompt(problem, _NO_IDS, number, args.file, opens_reasoning=args.opens_reasoning)
        text = response if isinstance(response, str) else as_typed(response) or ""
        yield prompt, text, row.get("finish_reason") == "length"


def _problem(row: Row, number: int, spec: str, answer_column: str | None) -> Problem:
    named = ((answer_column,),) if answer_column else ANSWER_COLUMNS
    if (spec == "math" or answer_column) and not find_cells(row, named):
        raise UserError(f"there is no answer column, only {', '.join(row)}; name it with data.answer_column=")
    ids = [as_typed(cell.value) for cell in find_cells(row, ID_COLUMNS)]
    prompt = None if spec in BUILT_IN else find_prompt(row)
    answer = None if spec == "code" else read_answer(row, answer_column)
    return Problem(next(filter(None, ids), str(number)), prompt.value if prompt else [], answer, row)


def _verdicts(pool: RewardPool, rows: Iterator[tuple[Prompt, str, bool]]) -> Iterator[tuple[Prompt, Verdict]]:
    pending: deque[tuple[Prompt, Future[Verdict]]] = deque()
    for prompt, response, truncated in rows:
        pending.append((prompt, pool.submit(prompt, response, truncated)))
        while pending and (len(pending) > _ROWS_AHEAD or pending[0][1].done()):
            first, future = pending.popleft()
            yield first, future.result()
    for prompt, future in pending:
        yield prompt, future.result()
