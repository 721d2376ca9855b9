"""Whether a run fits its devices, by the estimate, before any worker starts."""

from dataclasses import dataclass, replace
from typing import Any

from pepo_rl.config import Config
from pepo_rl.errors import UserError
from pepo_rl.system.resources import main_memory
from pepo_workers.planning.footprint import PROCESS_OVERHEAD, Footprint
from pepo_workers.planning.hardware import GIB, Hardware
from pepo_workers.planning.placement import Placement

_SMALLER_LEARNER = (
    "lower learner.max_tokens_per_micro_batch, or set learner.activation_checkpointing=true, "
    "learner.offload_optimizer=true or learner.lora_rank"
)


@dataclass(frozen=True)
class Need:
    name: str
    size: int
    room: int
    advice: str


def memory_needs(config: Config, placement: Placement, footprint: Footprint, gpu: int | None) -> list[Need]:
    """`gpu` is a device's memory, or None on CPUs."""
    if gpu is None:
        learner, devices = footprint.learner(), placement.engines * config.rollout.tensor_parallel
        total = placement.learners * (learner.peak + learner.offloaded + PROCESS_OVERHEAD)
        total += devices * (footprint.engine(None).peak + PROCESS_OVERHEAD)
        return [Need("main memory", total, main_memory(), _SMALLER_LEARNER)]
    training, generating = footprint.on_gpus(gpu, placement.shared)
    learners, engines = (
        ("the learner's turn", "the engine's turn")
        if placement.shared
        else ("a learner's GPU", "an engine's GPU")
    )
    return [
        Need(learners, training, gpu, _SMALLER_LEARNER),
        Need(engines, generating, gpu, "lower rollout.gpu_memory, or use more GPUs"),
    ]


def check_memory(config: Config, placement: Placement, hardware: Hardware, model: Any, prompt: int) -> None:
    """`model` is a transformers config, and `prompt` the longest one's length."""
    gpu = hardware.card.memory if hardware.gpus else None
    if not config.run.check_memory or (config.cluster.address and not gpu):  # other nodes' memory is unknown
        return
    footprint = Footprint(replace(config, data=replace(config.data, max_prompt_tokens=prompt)), model)
    override = "`pepo plan` shows the estimate, and run.check_memory=false starts all the same"
    for need in memory_needs(config, placement, footprint, gpu):
        if need.size > need.room:
            raise UserError(
                f"{need.name} is estimated to need {need.size / GIB:,.1f} GiB, of {need.room / GIB:,.1f}; "
                f"{need.advice}. {override}"
            )
    if gpu and not footprint.engine(gpu).sequences:
        raise UserError(
            f"an engine's cache is estimated to be too small for {footprint.longest:,} tokens; "
            f"raise rollout.gpu_memory or rollout.tensor_parallel. {override}"
        )
