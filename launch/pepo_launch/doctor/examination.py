"""Trains a tiny model for two steps, resumes it for a third, and checks what that left behind."""

import json
import logging
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pepo_launch.doctor.evidence import Evidence, Failed, require
from pepo_launch.doctor.tiny import tiny_model, tiny_tokenizer
from pepo_launch.jobs.training import run_job
from pepo_rl.config.data import DataConfig
from pepo_rl.config.keys import Role, keys_in
from pepo_rl.config.reward import RewardConfig
from pepo_rl.config.schema import CheckpointConfig, Config, LearnerConfig, RolloutConfig, RunConfig
from pepo_rl.errors import RunError, UserError
from pepo_rl.model.dtypes import DTYPES
from pepo_rl.records import Problem, Prompt
from pepo_rl.rewards.pool import RewardPool
from pepo_rl.system.redaction import redacted
from pepo_workers.cluster.environment import environment
from pepo_workers.planning.hardware import count_gpus

log = logging.getLogger(__name__)

_REWARD = "def parity(response, problem):\n    return float(sum(response.encode()) % 2)\n"
_PREAMBLE = "Think. " * 20  # fills a block of the prefix cache, which a sync must clear
_TEMPERATURE = 0.8


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    detail: str


def examine(asked: Config, folder: Path) -> Iterator[Outcome]:
    """`asked` has every `auto` decided. Only its devices, engine and transports are used."""
    first = _prepare(asked, folder)
    # An entropy bonus puts the learners' own entropies in the loss, where the engines' can be held to them.
    resumed = replace(
        first,
        loss=replace(first.loss, entropy_bonus=1.0),
        rollout=replace(first.rollout, entropy_temperature=_TEMPERATURE),
        run=replace(first.run, steps=3, allow_changes=True),
    )
    yield (trained := _outcome("train", partial(_train, first)))
    evidence = Evidence(first, resumed)
    checks = {
        "generate": evidence.generation,
        "logprobs": evidence.logprobs,
        "entropies": evidence.entropies,
        "grade": lambda: f"{evidence.grades()}; {_math_verifier()}",
        "update": evidence.update,
        "sync": evidence.sync,
    }
    for name, check in checks.items():
        yield _outcome(name, check)
    if not trained.passed:
        yield from (Outcome(name, False, "not reached") for name in ("resume", "learner"))
        return
    yield _outcome("resume", lambda: _train(resumed) and evidence.resume())
    yield _outcome("learner", evidence.learners)


def try_sandbox() -> Outcome:
    def check() -> str:
        tests = {"public_test_cases": [{"input": "2\n", "output": "4\n"}]}
        programs = [f"```python\nprint(int(input()) {change})\n```" for change in ("* 2", "* 3")]
        _expect_right_then_wrong("code", Problem("double", [], None, tests), programs)
        return "programs run under bubblewrap"

    return _outcome("sandbox", check)


def _math_verifier() -> str:
    _expect_right_then_wrong("math", Problem("half", [], "0.5", {}), [r"\boxed{\frac{1}{2}}", r"\boxed{2}"])
    return "the math verifier tells right from wrong"


def _expect_right_then_wrong(reward: str, problem: Problem, responses: list[str]) -> None:
    prompt = Prompt(problem, np.zeros(1, np.int32), 0, "doctor")
    with RewardPool(RewardConfig(name=reward, workers=1)) as pool:
        verdicts = [pool.submit(prompt, response, False).result() for response in responses]
    require([verdict.score for verdict in verdicts] == [1, 0], f"reward={reward} gave {verdicts}")


def _outcome(name: str, check: Callable[[], str]) -> Outcome:
    try:
        return Outcome(name, True, check())
    except (Failed, UserError, RunError) as error:
        return Outcome(name, False, redacted(str(error)))
    except Exception as error:  # a broken install raises anything
        log.error("%s", redacted(traceback.format_exc()))
        return Outcome(name, False, redacted(f"{type(error).__name__}: {error}"))


def _train(config: Config) -> str:
    return f"{len(run_job(config).metrics())} steps"


def _neutral(section: Any) -> dict[str, Any]:
    """The keys that say only how a result is reached."""
    return {key.name: key.value for key in keys_in(section) if key.has(Role.NEUTRAL)}


def _prepare(asked: Config, folder: Path) -> Config:
    model = tiny_model(num_attention_heads=max(4, 2 * asked.rollout.tensor_parallel))
    # Saving imports DeepSpeed, which warns where it has to guess the device.
    with environment({"DS_ACCELERATOR": "cuda" if count_gpus() else "cpu"}):
        model.to(DTYPES[asked.model.dtype]).save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    prompts = max(4, 2 * (asked.rollout.workers or 1), 2 * (asked.learner.workers or 1))  # work for everyone
    rows = [{"question": f"{_PREAMBLE}What is {i} + {i}?", "answer": 2 * i} for i in range(3 * prompts)]
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(_REWARD)
    return Config(
        model=replace(asked.model, path=str(folder / "model"), thinking=None),
        data=DataConfig(train=str(folder / "sums.jsonl"), eval=None, system_prompt=None),
        reward=RewardConfig(name="custom", function=f"{folder / 'reward.py'}:parity", workers=1),
        rollout=RolloutConfig(
            **_neutral(asked.rollout),
            prompts_per_step=prompts,
            group_size=4,
            max_new_tokens=16,
            temperature=_TEMPERATURE,
            top_p=0.95,
            vllm_args={k: v for k, v in asked.rollout.vllm_args.items() if k != "kv_cache_dtype"},  # inexact
        ),
        learner=LearnerConfig(
            **_neutral(asked.learner),
            lr=1e-3,  # enough that stale weights show, in bf16 too
            warmup_updates=0,
            updates_per_step=1,
            max_grad_norm=1e6,  # clipping would hide a wrong scale
        ),
        run=RunConfig(
            dir=str(folder / "run"),
            steps=2,
            stream=asked.run.stream,
            max_staleness=asked.run.max_staleness,
            deterministic=asked.run.deterministic,
        ),
        checkpoint=CheckpointConfig(every=1, keep=3),
        cluster=replace(asked.cluster, max_restarts=0),  # a worker that dies is a finding
    )
