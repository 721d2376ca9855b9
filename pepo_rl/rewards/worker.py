"""A grading process: loads rewards and grades responses, as the pool asks."""

import contextlib
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from pepo_rl.errors import UserError
from pepo_rl.records import Problem, Verdict
from pepo_rl.redaction import redacted
from pepo_rl.rewards.extraction import after_reasoning
from pepo_rl.rewards.settings import BUILT_IN, RewardConfig
from pepo_rl.user_code import source_digest

_DETAIL_CHARACTERS = 300


def _load(spec: str, config: RewardConfig) -> Callable[[str, Problem], Verdict]:
    # Imported here so that a worker pays only for the rewards that it serves.
    if spec == "math":
        from pepo_rl.rewards.math_reward import MathReward

        return MathReward(config)
    if spec == "code":
        from pepo_rl.rewards.code_reward import CodeReward

        return CodeReward(config)
    from pepo_rl.rewards.custom_reward import CustomReward

    return CustomReward(spec)


def _serve(connection: Connection) -> None:
    rewards = {}
    while True:
        match connection.recv():
            case "load", spec, settings:
                try:
                    rewards[spec] = _load(spec, RewardConfig(**settings))
                    connection.send(source_digest(spec))
                except UserError as error:
                    connection.send(error)
            case "grade", spec, response, problem, opens_reasoning:
                text = after_reasoning(response, opens_reasoning) if spec in BUILT_IN else response
                verdict = _grade(rewards[spec], text, problem)
                connection.send(
                    (verdict.score, verdict.status, redacted(verdict.detail)[:_DETAIL_CHARACTERS])
                )


def _grade(reward: Callable[[str, Problem], Verdict], text: str | None, problem: Problem) -> Verdict:
    if text is None:
        return Verdict(0.0, "no_answer", "the reasoning never ends")
    try:
        return reward(text, problem)
    except (Exception, SystemExit) as error:
        return Verdict(0.0, "error", f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    with contextlib.suppress(OSError):  # short of memory, the kernel should take a grader, not the trainer
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.set_inheritable(int(sys.argv[1]), False)
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
