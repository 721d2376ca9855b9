"""A grading process: loads rewards and grades responses, as the pool asks."""

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pepo_rl.errors import UserError
from pepo_rl.records import Problem, Verdict
from pepo_rl.redaction import redacted
from pepo_rl.rewards.custom_reward import CustomReward
from pepo_rl.rewards.extraction import after_reasoning
from pepo_rl.rewards.requests import Call, Loaded
from pepo_rl.rewards.settings import BUILT_IN, RewardConfig
from pepo_rl.user_code import source_digest

_DETAIL_CHARACTERS = 300


def _load(spec: str, config: RewardConfig, steps: int | None) -> Any:
    # Imported here so that a worker pays only for the rewards that it serves.
    if spec == "math":
        from pepo_rl.rewards.math_reward import MathReward

        return MathReward(config)
    if spec == "code":
        from pepo_rl.rewards.code_reward import CodeReward

        return CodeReward(config)
    return CustomReward(spec, config.args, steps)


def _serve(connection: Connection) -> None:
    rewards = {}
    while True:
        match connection.recv():
            case "load", spec, config, steps:
                try:
                    reward = rewards[spec] = _load(spec, config, steps)
                    traits = (
                        () if spec in BUILT_IN else (reward.is_async, reward.takes_group, tuple(reward.args))
                    )
                    connection.send(Loaded(source_digest(spec), *traits))
                except UserError as error:
                    connection.send(error)
            case "grade", call if call.spec in BUILT_IN:
                text = after_reasoning(call.responses[0].text, call.opens_reasoning)
                connection.send(_tidied([_verify(rewards[call.spec], text, call.problem)]))
            case "grade", call:
                connection.send(_tidied(rewards[call.spec](call.problem, call.source, call.responses)))
            case "start", key, call, seconds:
                task = _answer(connection, key, rewards[call.spec], call, seconds)
                asyncio.run_coroutine_threadsafe(task, _event_loop())


def _verify(verifier: Any, text: str | None, problem: Problem) -> Verdict:
    if text is None:
        return Verdict(0.0, "no_answer", "the reasoning never ends")
    try:
        return verifier(text, problem)
    except (Exception, SystemExit) as error:
        return Verdict(0.0, "error", f"{type(error).__name__}: {error}")


async def _answer(connection: Connection, key: int, reward: CustomReward, call: Call, seconds: float) -> None:
    try:
        verdicts = await asyncio.wait_for(reward.awaited(call.problem, call.source, call.responses), seconds)
    except TimeoutError:
        verdicts = call.timed_out(seconds)
    connection.send((key, _tidied(verdicts)))


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as a client that a reward keeps between them is bound to its loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _tidied(verdicts: Sequence[Verdict]) -> list[Verdict]:
    return [replace(verdict, detail=redacted(verdict.detail)[:_DETAIL_CHARACTERS]) for verdict in verdicts]


if __name__ == "__main__":
    with contextlib.suppress(OSError):  # short of memory, the kernel should take a grader, not the trainer
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.set_inheritable(int(sys.argv[1]), False)
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
