"""A grading process: loads rewards and grades responses, as the pool asks."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from pepo_rl.errors import UserError
from pepo_rl.records import Problem, Verdict
from pepo_rl.rewards.custom_reward import CustomReward
from pepo_rl.rewards.extraction import after_reasoning
from pepo_rl.rewards.requests import Call, Loaded
from pepo_rl.rewards.settings import VERIFIERS, RewardConfig
from pepo_rl.system.child import inherited_socket
from pepo_rl.system.futures import event_loop
from pepo_rl.system.redaction import redacted, remember_secrets
from pepo_rl.user_code.importer import source_in_use
from pepo_rl.user_code.loading import source_digest

_DETAIL_CHARACTERS = 300


def _load(spec: str, config: RewardConfig, steps: int | None) -> Any:
    # Imported here so that a worker pays only for the rewards that it serves.
    if spec == "math":
        from pepo_rl.rewards.math_reward import MathReward

        return MathReward(config)
    if spec == "code":
        from pepo_rl.rewards.code_reward import CodeReward

        return CodeReward(config)
    if spec == "gym":
        from pepo_rl.rewards.gym_reward import GymReward

        return GymReward(config)
    remember_secrets(config.args)  # an error that quotes one is saved with the rollouts
    return CustomReward(spec, config.args, steps, config.seconds_for(spec))


def _serve(connection: Connection) -> None:
    rewards = {}
    while True:
        match connection.recv():
            case "load", spec, config, steps:
                try:
                    reward = rewards[spec] = _load(spec, config, steps)
                    traits = (
                        () if spec in VERIFIERS else (reward.is_async, reward.takes_group, tuple(reward.args))
                    )
                    connection.send(Loaded(source_digest(spec, source_in_use), *traits))
                except UserError as error:
                    connection.send(error)
            case "grade", call if call.spec in VERIFIERS:
                text = after_reasoning(call.responses[0].text, call.opens_reasoning)
                connection.send(_tidied([_verify(rewards[call.spec], text, call.problem)]))
            case "grade", call:
                verdicts = rewards[call.spec](call.problem, call.source, call.responses, call.opens_reasoning)
                connection.send(_tidied(verdicts))
            case "start", key, call:
                task = _answer(connection, key, rewards[call.spec], call)
                asyncio.run_coroutine_threadsafe(task, event_loop())


def _verify(verifier: Any, text: str | None, problem: Problem) -> Verdict:
    if text is None:
        return Verdict(0.0, "no_answer", "the reasoning never ends")
    try:
        return verifier(text, problem)
    except (Exception, SystemExit) as error:
        return Verdict(0.0, "error", f"{type(error).__name__}: {error}")


async def _answer(connection: Connection, key: int, reward: CustomReward, call: Call) -> None:
    connection.send((key, _tidied(await reward.awaited(call))))


def _tidied(verdicts: Sequence[Verdict]) -> list[Verdict]:
    return [replace(verdict, detail=redacted(verdict.detail)[:_DETAIL_CHARACTERS]) for verdict in verdicts]


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(inherited_socket()))
