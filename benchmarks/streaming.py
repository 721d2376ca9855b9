"""Streaming against waiting, with each pool on cores or a GPU of its own, and long-tailed lengths."""

import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from pepo_launch.jobs.inputs import load_inputs, resolve_placement
from pepo_launch.settings.compose import load_config
from pepo_rl.algorithm.rules import CreditRule
from pepo_rl.rewards.pool import RewardPool
from pepo_rl.rollout.generation import Generator
from pepo_rl.rollout.sampler import Sampler
from pepo_rl.system.timer import StepTimer
from pepo_rl.training.credit_assignment import CreditAssigner
from pepo_rl.training.updates import Updates
from pepo_workers.cluster.pools import open_pools
from tests.tiny import save_tiny

STEPS = 2
REWARD = "def parity(response, problem): return sum(response.encode()) % 2"


def streaming_gain(scratch: Path) -> dict[str, Any]:
    """A random model stops with the same chance at every token, so its lengths are geometric."""
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "initializer_range": 0.02}
    (scratch / "reward.py").write_text(REWARD)
    words = [
        "recipe=quickstart",
        f"model.path={save_tiny(scratch / 'random', **shape, tied=False)}",
        "data.eval=null",
        "data.system_prompt=null",
        "reward=custom",
        f"reward.function={scratch / 'reward.py'}:parity",
        "cluster.share_devices=false",
        "rollout.engine=transformers",
        "rollout.prompts_per_step=16",
        "rollout.group_size=4",
        "rollout.max_new_tokens=640",
        "rollout.temperature=1",
        "learner.lr=0",
    ]
    inputs = load_inputs(*resolve_placement(load_config(words), trains=True))
    seconds, lengths = defaultdict(list), []
    torch.set_num_threads(1)
    with (
        RewardPool(inputs.config.reward) as rewards,
        open_pools(inputs.config, inputs.placement, inputs.engine_spec, scratch / "logs") as pools,
    ):
        generator = Generator(pools.engines, rewards, inputs.model.decode, inputs.config)
        # Each step is repeated under every setting, on the same rollouts. The very first warms up.
        cases = [(s, u, stream) for s in range(1, STEPS + 1) for u in (1, 8) for stream in (False, True)]
        for step, updates_per_step, stream in [cases[1], *cases]:
            config = replace(
                inputs.config, learner=replace(inputs.config.learner, updates_per_step=updates_per_step)
            )
            credit, began = (
                CreditAssigner(config, CreditRule(config.credit), pools.learners, None),
                time.perf_counter(),
            )
            updates = Updates(config, pools.learners, StepTimer(), lambda row, tokens: 0.0, step)
            for groups in Sampler(config, inputs.corpus.draw, generator, StepTimer(), stream=stream).groups(
                step
            ):
                updates.feed(credit(groups))
            pools.sync(step)
            seconds[updates_per_step, stream].append(time.perf_counter() - began)
            lengths += [len(rollout.response_ids) for rollout in updates.result().rollouts]
    result: dict[str, Any] = {"length_median": float(np.median(lengths)), "length_max": max(lengths)}
    for count in (1, 8):
        waiting, streaming = (fmean(seconds[count, stream][-STEPS:]) for stream in (False, True))
        result[f"{count}_updates"] = {
            "waiting": waiting,
            "streaming": streaming,
            "saved": 1 - streaming / waiting,
        }
    return result
