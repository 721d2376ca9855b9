"""Whether a run fits its devices, and how slow it will be, by the estimate, before any worker starts."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pepo_rl.config.schema import Config
from pepo_rl.errors import UserError
from pepo_workers.planning.cost import CostModel, Workload
from pepo_workers.planning.footprint import Footprint
from pepo_workers.planning.hardware import FULL, GIB, Hardware, measured_core
from pepo_workers.planning.placement import Placement
from pepo_workers.planning.room import describe_room, engine_share, learner_fullness, make_room, with_learner

log = logging.getLogger(__name__)

_SHORT = 256  # tokens, below which shorter responses are no remedy
_SLOW_MINUTES = 15
_QUICK_FLOPS = 1e13  # a smaller step is quick on any CPU, which is then not measured
_REMEDIES: dict[str, dict[str, Any]] = {
    "learner.zero_stage=3": {"zero_stage": 3},
    "learner.offload_optimizer=true": {"offload_optimizer": True},
    "learner.offload_optimizer=true learner.zero_stage=3": {"offload_optimizer": True, "zero_stage": 3},
    "learner.lora_rank=32": {"lora_rank": 32},
}


@dataclass(frozen=True)
class Need:
    name: str
    size: int
    room: int  # 0 where it is unknown
    advice: str | None  # None where it fits


def fit_memory(config: Config, placement: Placement, hardware: Hardware, model: Any, prompt: int) -> Config:
    """Makes room or refuses. `model` is a transformers config, and `prompt` the longest one's length."""
    asked = replace(config, data=replace(config.data, max_prompt_tokens=prompt))
    made = make_room(asked, placement, hardware, model)
    if config.run.check_memory:
        _check(made, placement, hardware, model)
    for line in describe_room(asked, made):
        log.info("Memory: %s", line)
    return replace(made, data=config.data)


def memory_needs(config: Config, placement: Placement, hardware: Hardware, model: Any) -> Iterator[Need]:
    """Takes what `make_room` returned."""
    footprint, ram, gpu = Footprint(config, model), hardware.host_memory, hardware.card.memory
    if not hardware.gpus:
        size = footprint.on_cpus(ram) // hardware.nodes
        advice = _smaller_learner(config, placement, hardware, model) if 0 < ram < size else None
        yield Need("host RAM", size, ram, advice)
        return
    training, generating = footprint.on_gpus(gpu, placement.shared)
    learners, engines = "a learner's GPU", "an engine's GPU"
    if placement.shared:
        learners, engines = "the learner's turn", "the engine's turn"
    advice = _smaller_learner(config, placement, hardware, model) if training > FULL * gpu else None
    yield Need(learners, training, gpu, advice)
    advice = (
        cache_advice(config, placement, hardware, model)
        or "use more GPUs, or a higher rollout.tensor_parallel"
    )
    if placement.engines:
        yield Need(engines, generating, gpu, advice if generating > FULL * gpu else None)
    size = footprint.on_host(placement, hardware.node_gpus, ram)
    advice = "give the job more (Slurm's --mem, a container's limit), or set learner.lora_rank=32"
    yield Need("host RAM", size, ram, advice if 0 < ram < size else None)


def announce_slowness(
    config: Config, placement: Placement, hardware: Hardware, model: Any, problems: int, responses: int
) -> None:
    """`problems` and `responses` are those of one evaluation."""
    rollout = config.rollout
    if not hardware.gpus:
        tokens = (responses + rollout.prompts_per_step * rollout.group_size) * rollout.max_new_tokens
        if 2 * Footprint(config, model).parameters * tokens < _QUICK_FLOPS:
            return
        hardware = replace(hardware, card=measured_core())
    cost, work = CostModel(config, model, placement, hardware), Workload.expected(config)
    if (minutes := cost.step(work).seconds / 60) > _SLOW_MINUTES:
        log.warning(
            "if responses are near their limit, a step takes an estimated %.0f minutes here, and the run "
            "%.0f hours. Use %s, or lower rollout.max_new_tokens (%d) or rollout.prompts_per_step (%d)%s",
            minutes,
            minutes * config.run.steps / 60,
            "more GPUs" if hardware.gpus else "a GPU",
            rollout.max_new_tokens,
            rollout.prompts_per_step,
            "" if hardware.gpus else "; recipe=quickstart is sized for trying things on a CPU",
        )
    minutes = cost.generation_seconds(problems, responses / problems, work) / 60 if problems else 0
    if minutes > _SLOW_MINUTES:
        log.warning(
            "each evaluation makes %d responses in an estimated %.0f minutes, and one runs before step 1; "
            "eval.samples, data.eval_limit or data.eval shorten it",
            responses,
            minutes,
        )


def _check(config: Config, placement: Placement, hardware: Hardware, model: Any) -> None:
    override = "`pepo plan` shows the estimate, and run.check_memory=false starts all the same"
    for need in memory_needs(config, placement, hardware, model):
        if need.advice:
            margin = f", which is over {FULL:.0%}" if need.size <= need.room else ""
            raise UserError(
                f"{need.name} is estimated to need {need.size / GIB:,.1f} GiB, "
                f"of {need.room / GIB:,.1f}{margin}; {need.advice}. {override}"
            )
    if hardware.gpus and (advice := cache_advice(config, placement, hardware, model)):
        longest = Footprint(config, model).longest
        raise UserError(
            f"an engine's cache is estimated to be too small for {longest:,} tokens; {advice}. {override}"
        )


def cache_advice(config: Config, placement: Placement, hardware: Hardware, model: Any) -> str | None:
    """None where an engine has room for the longest sequence."""
    if Footprint(config, model).engine(hardware.card.memory if hardware.gpus else None).sequences:
        return None
    if not hardware.gpus:
        return "raise rollout.cpu_cache_gib"
    if _holds_a_sequence(config, placement, hardware, model):
        return "raise rollout.gpu_memory"
    return "lower rollout.max_new_tokens or data.max_prompt_tokens, or use more GPUs or larger ones"


def _holds_a_sequence(config: Config, placement: Placement, hardware: Hardware, model: Any) -> bool:
    """With the most of its GPU that an engine can have."""
    rollout = replace(config.rollout, gpu_memory=engine_share(config, placement, hardware, model))
    return Footprint(replace(config, rollout=rollout), model).engine(hardware.card.memory).sequences > 0


def _smaller_learner(config: Config, placement: Placement, hardware: Hardware, model: Any) -> str:
    """Names only what is estimated to be enough."""

    def fits(config: Config) -> bool:
        has_room = learner_fullness(config, placement, hardware, model) <= FULL
        return has_room and (not hardware.gpus or _holds_a_sequence(config, placement, hardware, model))

    more = "use more GPUs or larger ones" if hardware.gpus else "use a machine with more"
    shorter = replace(
        config,
        data=replace(config.data, max_prompt_tokens=min(config.data.max_prompt_tokens, _SHORT)),
        rollout=replace(config.rollout, max_new_tokens=min(config.rollout.max_new_tokens, _SHORT)),
    )
    shorter = with_learner(shorter, max_tokens_per_micro_batch=2 * _SHORT)
    lower = "lower rollout.max_new_tokens and data.max_prompt_tokens"
    for base, first in ((config, ""), (shorter, f"{lower}, and ")):
        if first and fits(base):
            return f"{lower}, or {more}"
        if enough := [words for words, changes in _REMEDIES.items() if fits(with_learner(base, **changes))]:
            return f"{first}set {' or '.join(enough)}, or {more}"
    return more
