"""Makes room for a run that would fill its devices, by settings that change no result."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pepo_rl.config.schema import Config
from pepo_rl.model.probe import probe
from pepo_workers.planning.footprint import PROCESS_OVERHEAD, Footprint
from pepo_workers.planning.hardware import FULL, Hardware
from pepo_workers.planning.placement import Placement

_BUSY_TOKENS = 4096  # a micro-batch of this many keeps a GPU busy, so going down to it costs little
_SPARE_SHARE = 0.5  # of a learner's free memory, for layers that are not recomputed. The rest is a margin


def make_room(config: Config, placement: Placement, hardware: Hardware, model: Any) -> Config:
    """The first settings that fit, or else the smallest. `model` is a transformers config."""
    if hardware.gpus:
        config = _with_fewest_checkpoints(config, placement, hardware, model)
    if not config.run.check_memory or not (hardware.gpus or hardware.host_memory):
        return config
    if hardware.gpus:
        share = min(config.rollout.gpu_memory or 1, engine_share(config, placement, hardware, model))
        config = replace(config, rollout=replace(config.rollout, gpu_memory=share))
    for smaller in _ever_smaller(config, Footprint(config, model)):
        if learner_fullness(smaller, placement, hardware, model) <= FULL:
            break
    return smaller


def describe_room(asked: Config, made: Config) -> Iterator[str]:
    """A line on what `make_room` changed, if anything."""
    changes = {}
    if made.learner.max_tokens_per_micro_batch != asked.learner.max_tokens_per_micro_batch:
        changes["learner.max_tokens_per_micro_batch"] = f"{made.learner.max_tokens_per_micro_batch}"
    if made.learner.activation_checkpointing != asked.learner.activation_checkpointing:
        changes["learner.activation_checkpointing"] = "true"
    if (layers := made.learner.checkpointed_layers) and layers != asked.learner.checkpointed_layers:
        changes["learner.checkpointed_layers"] = f"{layers}"
    if made.rollout.gpu_memory != asked.rollout.gpu_memory:
        changes["rollout.gpu_memory"] = f"{made.rollout.gpu_memory}"
    if changes:
        overrides = " ".join(f"{key}={value}" for key, value in changes.items())
        yield f"to stay under {FULL:.0%} of the memory it uses {overrides}, which changes no result"


def engine_share(config: Config, placement: Placement, hardware: Hardware, model: Any) -> float:
    """The most of its GPU that an engine can have."""
    others = Footprint(config, model).beside_engine() if placement.shared else PROCESS_OVERHEAD
    return max(0.1, math.floor(100 * (FULL - others / hardware.card.memory)) / 100)


def learner_fullness(config: Config, placement: Placement, hardware: Hardware, model: Any) -> float:
    """The share of a GPU, or with none of the host's RAM, that is in use while a learner works."""
    footprint = Footprint(config, model)
    if hardware.gpus:
        return footprint.on_gpus(hardware.card.memory, placement.shared)[0] / hardware.card.memory
    return footprint.on_cpus(hardware.host_memory) / hardware.nodes / hardware.host_memory


def with_learner(config: Config, **changes: Any) -> Config:
    return replace(config, learner=replace(config.learner, **changes))


def _ever_smaller(config: Config, footprint: Footprint) -> Iterator[Config]:
    """From the settings as they are, with what costs the least time first."""
    yield config
    tokens, layers = footprint.row_tokens, footprint.shape.layers
    while tokens > (least := max(footprint.longest, _BUSY_TOKENS)):
        tokens = max(tokens // 2, least)
        yield (config := with_learner(config, max_tokens_per_micro_batch=tokens))
    for count in range(config.learner.recomputed_layers(layers) + 1, layers + 1):
        yield (config := with_learner(config, activation_checkpointing=True, checkpointed_layers=count))
    while tokens > footprint.longest:
        tokens = max(tokens // 2, footprint.longest)
        yield with_learner(config, max_tokens_per_micro_batch=tokens)


def _with_fewest_checkpoints(config: Config, placement: Placement, hardware: Hardware, model: Any) -> Config:
    """Decides `learner.checkpointed_layers` where it is null."""
    learner, footprint = config.learner, Footprint(config, model)
    undecided = learner.activation_checkpointing and learner.checkpointed_layers is None
    if not (undecided and probe(model).shares_prompts):  # the activations of recurrent layers are not known
        return config
    spare = max(0.0, FULL - learner_fullness(config, placement, hardware, model)) * hardware.card.memory
    kept = int(_SPARE_SHARE * spare // footprint.layer_activations)
    return with_learner(config, checkpointed_layers=max(0, footprint.shape.layers - kept))
