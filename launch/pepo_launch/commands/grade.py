"""`pepo grade`: scores a file of responses, to audit a verifier before training on it."""

import argparse
import json
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import fields
from statistics import fmean

import numpy as np

from pepo_launch.settings.subset import with_settings
from pepo_rl.config import Config
from pepo_rl.data.columns import Row, as_typed, find_cells, find_id
from pepo_rl.data.questions import QuestionReader, with_code_names
from pepo_rl.data.rows import TABLES, read_rows, suffix
from pepo_rl.data.settings import Source
from pepo_rl.errors import UserError
from pepo_rl.records import Problem, Prompt, Response, Verdict
from pepo_rl.rewards.pool import RewardPool
from pepo_rl.rewards.settings import RewardConfig, names_a_reward, verifier_of
from pepo_rl.system.terminal import printable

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
        "--reward", default="math", help="math (the default), code, file.py:name, module:name, or a [list]"
    )
    parser.add_argument("--opens-reasoning", action="store_true", help="the chat template opened <think>")
    args = parser.parse_intermixed_args(argv)
    listed = args.reward.startswith("[")
    words = [f"reward.function={args.reward}"] * listed + args.settings
    config = with_settings(Config(reward=_reward("math" if listed else args.reward)), words, _KEYS)
    statuses: Counter[str] = Counter()
    total = 0.0
    parts: dict[str, list[float]] = defaultdict(list)
    with RewardPool(config.reward) as pool:
        for prompt, verdict in _verdicts(pool, _read(args.file, config, args.opens_reasoning)):
            line = {"row": prompt.index, "id": prompt.problem.id, "reward": verdict.score}
            line |= {"status": verdict.status, "detail": verdict.detail}
            line |= {"reward": None} if verdict.status == "unscored" else {}
            print(json.dumps(line | ({"parts": verdict.parts} if verdict.parts else {})), flush=True)
            for name, value in verdict.parts.items():
                parts[name].append(value)
            statuses[verdict.status] += 1
            total += verdict.score
    if not statuses:
        raise UserError(f"{args.file} has no rows")
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    print(
        f"mean reward {total / max(statuses.total() - statuses['unscored'], 1):.4f}: {counts}",
        file=sys.stderr,
    )
    for name, values in parts.items():
        print(printable(f"  {name} {fmean(values):.4f}"), file=sys.stderr)
    return 0


def _reward(name: str) -> RewardConfig:
    if not names_a_reward(name):
        raise UserError(f"--reward must be math, code, file.py:name or module:name, not {name!r}")
    return RewardConfig("custom", name) if ":" in name else RewardConfig(name)


def _read(file: str, config: Config, opens_reasoning: bool) -> Iterator[tuple[Prompt, Response]]:
    """Each row is a group of its own."""
    named = (config.data.prompt_column, config.data.answer_column)
    source = Source("FILE", file, prompt_column=named[0], answer_column=named[1])
    questions = QuestionReader(
        source,
        verifier_of(config.reward.spec),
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
        ids = next((cell.value for cell in find_cells(row, (("completion_ids", "response_ids"),))), None)
        prompt = Prompt(problem, _NO_IDS, number, file, opens_reasoning=opens_reasoning)
        yield prompt, Response(response, truncated, ids if isinstance(ids, list) else None)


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


def _verdicts(pool: RewardPool, rows: Iterator[tuple[Prompt, Response]]) -> Iterator[tuple[Prompt, Verdict]]:
    pending: deque[tuple[Prompt, Future[list[Verdict]]]] = deque()
    for prompt, response in rows:
        pending.append((prompt, pool.grade(prompt, [response])))
        while pending and (len(pending) > _ROWS_AHEAD or pending[0][1].done()):
            first, future = pending.popleft()
            yield first, future.result()[0]
    for prompt, future in pending:
        yield prompt, future.result()[0]
