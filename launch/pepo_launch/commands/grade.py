"""`pepo grade`: scores a file of responses, to audit a verifier before training on it."""

import argparse
import json
import sys
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import fields

import numpy as np

from pepo_launch.few_keys import with_settings
from pepo_rl.config import Config
from pepo_rl.data.columns import Row, as_typed, find_cells, find_id
from pepo_rl.data.questions import QuestionReader, with_code_names
from pepo_rl.data.rows import TABLES, read_rows, suffix
from pepo_rl.data.settings import Source
from pepo_rl.errors import UserError
from pepo_rl.records import Problem, Prompt, Verdict
from pepo_rl.rewards.pool import RewardPool
from pepo_rl.rewards.settings import RewardConfig, names_a_reward
from pepo_rl.terminal import printable

_REWARD_KEYS = [f"reward.{field.name}" for field in fields(RewardConfig) if field.name != "name"]
_KEYS = ["reward", *_REWARD_KEYS, "data.answer_column", "data.prompt_column"]
_ROWS_AHEAD = 256  # keeps the workers busy without holding the whole file
_NO_IDS = np.zeros(0, np.int32)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pepo grade",
        description="Scores each row's response against its answer or tests, and prints one JSON line a row.",
    )
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("settings", nargs="*", metavar="key=value", help=", ".join(_KEYS))
    parser.add_argument(
        "--reward", default="math", help="math (the default), code, file.py:name or module:name"
    )
    parser.add_argument("--opens-reasoning", action="store_true", help="the chat template opened <think>")
    args = parser.parse_intermixed_args(argv)
    config = with_settings(Config(reward=_reward(args.reward)), args.settings, _KEYS)
    statuses: Counter[str] = Counter()
    total = 0.0
    with RewardPool(config.reward) as pool:
        for prompt, verdict in _verdicts(pool, _read(args.file, config, args.opens_reasoning)):
            line = {"row": prompt.index, "id": prompt.problem.id, "reward": verdict.score}
            print(json.dumps(line | {"status": verdict.status, "detail": verdict.detail}), flush=True)
            statuses[verdict.status] += 1
            total += verdict.score
    if not statuses:
        raise UserError(f"{args.file} has no rows")
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    print(f"mean reward {total / statuses.total():.4f}: {counts}", file=sys.stderr)
    return 0


def _reward(name: str) -> RewardConfig:
    if not names_a_reward(name):
        raise UserError(f"--reward must be math, code, file.py:name or module:name, not {name!r}")
    return RewardConfig("custom", name) if ":" in name else RewardConfig(name)


def _read(file: str, config: Config, opens_reasoning: bool) -> Iterator[tuple[Prompt, str, bool]]:
    """Each row's prompt, its response, and whether that was truncated."""
    named = (config.data.prompt_column, config.data.answer_column)
    source = Source("FILE", file, prompt_column=named[0], answer_column=named[1])
    questions = QuestionReader(
        source,
        config.reward.spec,
        lambda: (row for _, row in read_rows(file, named, lambda _: None)),
        suffix(file) in TABLES,
    )
    for number, row in read_rows(
        file, named, lambda said: print(f"pepo: {printable(said)}", file=sys.stderr)
    ):
        try:
            response, problem = _response(row), _problem(row, number, questions)
        except UserError as error:
            raise UserError(f"{file}, row {number}: {error}") from None
        truncated = any(as_typed(cell.value) == "length" for cell in find_cells(row, (("finish_reason",),)))
        yield Prompt(problem, _NO_IDS, number, file, opens_reasoning=opens_reasoning), response, truncated


def _response(row: Row) -> str:
    if not (cells := find_cells(row, (("response",),))):
        raise UserError(f"there is no response column, only {', '.join(row)}")
    response = cells[0].value
    if isinstance(response, list | dict):
        raise UserError("the response must be text, and one to a row")
    return response if isinstance(response, str) else as_typed(response) or ""


def _problem(row: Row, number: int, questions: QuestionReader) -> Problem:
    name, named = find_id(row) or str(number), questions.source.prompt_column
    if questions.reward == "code":
        return Problem(name, [], None, with_code_names(row))
    required = bool(named) or questions.reward != "math"
    messages, _, answer, _ = questions.read(row, answer_required=True, prompt_required=required)
    if named and messages is None:
        raise UserError(f"there is no prompt column {named!r}")
    return Problem(name, messages or [], answer.value if answer else None, row)


def _verdicts(pool: RewardPool, rows: Iterator[tuple[Prompt, str, bool]]) -> Iterator[tuple[Prompt, Verdict]]:
    pending: deque[tuple[Prompt, Future[Verdict]]] = deque()
    for prompt, response, truncated in rows:
        pending.append((prompt, pool.submit(prompt, response, truncated)))
        while pending and (len(pending) > _ROWS_AHEAD or pending[0][1].done()):
            first, future = pending.popleft()
            yield first, future.result()
    for prompt, future in pending:
        yield prompt, future.result()
