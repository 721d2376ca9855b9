"""Refuses settings that cannot work, once, at launch, naming the key."""

import math
import re
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from pepo_rl.config import Config
from pepo_rl.errors import UserError

_MOST = 1 << 20
_STOP_STRING = re.compile(r"[^\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]{1,256}")

_CHOICES: dict[str, tuple[Any, ...]] = {
    "model.dtype": ("auto", "bf16", "fp32"),
    "advantage.name": ("group", "dr_grpo", "rloo", "tracker"),
    "credit.name": ("uniform", "proximal", "entropy_bonus", "top_fraction", "clip_cov", "custom"),
    "credit.score": ("entropy", "proximal"),
    "loss.objective": ("ppo", "gspo", "cispo", "sapo", "dppo", "archer", "custom"),
    "learner.schedule": ("constant", "linear", "cosine"),
    "loss.denominator": ("tokens", "responses", "max_length"),
    "loss.anchor": ("engine", "learner"),
    "rollout.engine": ("auto", "vllm", "transformers"),
    "learner.zero_stage": (1, 2, 3),
    "cluster.mode": ("ray", "inline"),
}

_RANGES: list[tuple[str, Callable[[float], bool], str]] = [
    (
        "at least 1",
        lambda value: value >= 1,
        """rollout.workers rollout.tensor_parallel rollout.prompts_per_step rollout.group_size
        rollout.max_new_tokens rollout.max_sequences learner.workers learner.updates_per_step
        learner.max_tokens_per_micro_batch eval.samples run.steps checkpoint.keep loss.importance_cap
        rollout.max_turns""",
    ),
    (
        "0 or more",
        lambda value: value >= 0,
        """seed advantage.first_pass credit.bonus_scale loss.clip_low loss.clip_high loss.kl
        loss.length_buffer rollout.top_k rollout.refill_rounds learner.lr learner.warmup_updates
        learner.weight_decay learner.lora_rank eval.every run.max_staleness run.save_rollouts_every
        checkpoint.every checkpoint.minutes cluster.max_restarts learner.checkpointed_layers""",
    ),
    (
        "above 0",
        lambda value: value > 0,
        """credit.tau rollout.entropy_temperature rollout.cpu_cache_gib learner.eps learner.max_grad_norm
        learner.lora_alpha run.max_logprob_mismatch cluster.timeout_minutes rollout.tool_timeout""",
    ),
    # Below this, what is divided by them overflows in fp32.
    ("at least 1e-30", lambda value: value >= 1e-30, "credit.tau rollout.entropy_temperature learner.eps"),
    (
        "at most 65,536",
        lambda value: value <= 65_536,
        """rollout.workers rollout.tensor_parallel rollout.group_size learner.workers learner.lora_rank
        eval.samples advantage.first_pass run.max_staleness""",
    ),
    (
        f"at most {_MOST:,}",
        lambda value: value <= _MOST,
        "rollout.prompts_per_step rollout.max_new_tokens rollout.max_sequences credit.window",
    ),
    (
        "above 0 and at most 1",
        lambda value: 0 < value <= 1,
        "advantage.forgetting credit.fraction rollout.top_p rollout.gpu_memory eval.top_p",
    ),
    # vLLM refuses a higher temperature, and silently raises a lower one, which the learner would not follow.
    ("from 0.01 to 2", lambda value: 0.01 <= value <= 2, "rollout.temperature"),
    ("0, or from 0.01 to 2", lambda value: value == 0 or 0.01 <= value <= 2, "eval.temperature"),
    ("from 0 to 16", lambda value: 0 <= value <= 16, "rollout.draft_tokens"),
    ("above 1", lambda value: value > 1, "loss.dual_clip"),
    ("a finite number", math.isfinite, "credit.success_threshold loss.entropy_bonus"),
    ("a positive odd number", lambda value: value > 0 and value % 2 == 1, "credit.window"),
]


def check_config(config: Config) -> None:
    for key, choices in _CHOICES.items():
        if (value := attrgetter(key)(config)) not in choices:
            raise UserError(f"{key} must be one of {', '.join(map(str, choices))}, not {value!r}")
    for wording, holds, keys in _RANGES:
        for key in keys.split():
            value = attrgetter(key)(config)
            if value is not None and not (abs(value) < 1e300 and holds(value)):
                raise UserError(f"{key} must be {wording}, not {value}")
    config.data.check()
    config.reward.check()
    for conflict in _conflicts(config):
        raise UserError(conflict)


def _conflicts(config: Config) -> Iterator[str]:
    rollout, credit, loss, learner = config.rollout, config.credit, config.loss, config.learner
    if learner.checkpointed_layers and not learner.activation_checkpointing:
        yield "learner.checkpointed_layers needs learner.activation_checkpointing=true"
    if config.advantage.name == "tracker":
        if rollout.group_size != 1:
            yield "the tracker takes one rollout per prompt, so rollout.group_size must be 1"
        if rollout.prompts_per_step < 2:
            yield "the tracker normalises over a step, so rollout.prompts_per_step must be at least 2"
        if rollout.refill_rounds:
            yield "rollout.refill_rounds replaces groups of equal scores, but the tracker has no groups"
    elif rollout.group_size == 1:
        yield (
            "rollout.group_size=1 makes every group advantage 0, so nothing would be learned; "
            "raise it, or use a single-stream method such as method=pespo"
        )
    if rollout.prompts_per_step * rollout.group_size > _MOST:
        yield f"rollout.prompts_per_step × rollout.group_size must be at most {_MOST:,}"
    if learner.updates_per_step > rollout.prompts_per_step:
        yield (
            f"learner.updates_per_step ({learner.updates_per_step}) exceeds rollout.prompts_per_step "
            f"({rollout.prompts_per_step}), and each update needs a whole group"
        )
    if credit.name == "custom" and not credit.function:
        yield "credit=custom needs credit.function=file.py:name"
    if credit.name != "custom" and (credit.function or credit.args):
        yield "credit.function and credit.args are used only with credit=custom"
    if loss.objective == "custom" and not loss.function:
        yield "loss.objective=custom needs loss.function=file.py:name"
    if loss.objective != "custom" and (loss.function or loss.args):
        yield "loss.function and loss.args are used only with loss.objective=custom"
    for key in ("clip_low", "clip_high", "dual_clip"):
        if getattr(loss, key) is not None and loss.objective not in ("ppo", "gspo", "cispo"):
            yield f"loss.{key} would do nothing, as loss.objective={loss.objective} has its own bounds"
    if loss.objective == "dppo" and loss.anchor != "engine":
        yield "loss.objective=dppo takes its ratio to the engine's logprobs, so it needs loss.anchor=engine"
    if len(rollout.stop) > 64 or not all(map(_STOP_STRING.fullmatch, map(str, rollout.stop))):
        yield "rollout.stop takes at most 64 strings, each of 1 to 256 printable characters or line ends"
    if config.checkpoint.best and config.data.eval is None:
        yield "checkpoint.best goes by the evaluations, so it needs data.eval"
    if loss.importance_cap is not None and loss.anchor != "learner":
        yield "loss.importance_cap corrects the learner's anchor, so it needs loss.anchor=learner"
    if loss.objective == "cispo" and loss.clip_low is not None:
        yield "loss.objective=cispo has no lower bound, so loss.clip_low would do nothing"
    if loss.length_buffer > rollout.max_new_tokens:
        yield f"loss.length_buffer ({loss.length_buffer}) exceeds rollout.max_new_tokens"
    if len(learner.betas) != 2 or not all(0 <= beta < 1 for beta in learner.betas):
        yield f"learner.betas must be two numbers from 0 to below 1, not {learner.betas}"
    if learner.lora_alpha is not None and not learner.lora_rank:
        yield "learner.lora_alpha needs learner.lora_rank"
    if config.eval.temperature == 0 and (config.eval.samples or 1) > 1:
        yield "eval.samples above 1 would repeat one greedy response; set eval.temperature above 0"
    if config.cluster.mode == "inline" and max(rollout.workers or 1, learner.workers or 1) > 1:
        yield "cluster.mode=inline runs one of each, so rollout.workers and learner.workers must be 1"
    if config.cluster.mode == "inline" and rollout.tensor_parallel > 1:
        yield "rollout.tensor_parallel above 1 needs cluster.mode=ray"
    if config.cluster.mode == "inline" and config.cluster.address:
        yield "cluster.address names a Ray cluster, so it needs cluster.mode=ray"
    if config.run.deterministic and config.run.max_staleness:
        yield "run.deterministic needs run.max_staleness=0: above that, timing decides which weights sample"
