"""Memory and disk in bytes, estimated from the settings and the model's config alone.

Every prompt and response is taken at its longest. `benchmarks/memory.py` compares these with real peaks.
"""

from dataclasses import dataclass
from typing import Any

from pepo_rl.algorithm.objective import needs_reference
from pepo_rl.config import Config
from pepo_rl.model.architecture import shape_of
from pepo_rl.model.dtypes import DTYPES
from pepo_rl.model.head import BUDGET_BYTES
from pepo_workers.planning.hardware import GIB
from pepo_workers.specs import REDUCE_BUCKET, SLOT_CACHE_SHARE, state_leaves_device
from pepo_workers.sync.buckets import BUCKET_BYTES

PROCESS_OVERHEAD = GIB  # an allowance: on a GPU the CUDA context and workspaces, on a CPU the libraries
_SAVED_PER_TOKEN = 16  # an id, three floats and some text, compressed


@dataclass(frozen=True)
class LearnerMemory:
    """Of one rank."""

    weights: int
    optimizer: int  # master weights and both moments
    gradients: int
    activations: int  # with all else that lasts only for one micro-batch
    update: int  # what lasts only for an optimizer update, when the activations are gone
    offloaded: int  # in main memory
    asleep: int  # what stays on a shared GPU during the engine's turn

    @property
    def peak(self) -> int:
        return self.weights + self.optimizer + self.gradients + max(self.activations, self.update)


@dataclass(frozen=True)
class EngineMemory:
    """Of one device."""

    weights: int
    cache: int
    scratch: int  # logits, and a prompt's activations
    sequences: int  # of the greatest length, that the cache has room for

    @property
    def peak(self) -> int:
        return self.weights + self.cache + self.scratch


@dataclass(frozen=True)
class Disk:
    checkpoints: int
    model: int
    rollouts: int

    @property
    def total(self) -> int:
        return self.checkpoints + self.model + self.rollouts


class Footprint:
    def __init__(self, config: Config, model: Any) -> None:
        """`config` has every `auto` decided, and `model` is a transformers config."""
        self._config, self.shape = config, shape_of(model)
        self._width = DTYPES[config.model.dtype].itemsize
        self.parameters = self.shape.parameters
        self._adapters = config.learner.lora_rank * self.shape.adapter_sides
        self.trainable: int = self._adapters or self.parameters
        self.longest = config.data.max_prompt_tokens + config.rollout.max_new_tokens

    @property
    def row_tokens(self) -> int:
        """Of the largest micro-batch."""
        rollout, learner = self._config.rollout, self._config.learner
        groups = -(-rollout.prompts_per_step // learner.updates_per_step)
        update = groups * (self._config.data.max_prompt_tokens + rollout.group_size * rollout.max_new_tokens)
        return max(self.longest, min(learner.max_tokens_per_micro_batch, update))

    @property
    def cache_per_token(self) -> int:
        """On one of an engine's devices: a longest sequence's bytes, over its tokens."""
        rollout, shape = self._config.rollout, self.shape
        width = 1 if str(rollout.vllm_args.get("kv_cache_dtype")).startswith("fp8") else self._width
        # Only vLLM lets go of what has left a window.
        windows = shape.windows if rollout.engine == "vllm" else [None] * len(shape.windows)
        held = sum(min(window or self.longest, self.longest) for window in windows)
        sequence = width * shape.cached * held + 4 * shape.state
        return max(1, sequence // self.longest // rollout.tensor_parallel)

    def on_gpus(self, gpu: int, shared: bool) -> tuple[int, int]:
        """The most that a GPU of this size holds while a learner works there, and while an engine does."""
        if not shared:
            return self.learner().peak + PROCESS_OVERHEAD, self.engine(gpu).peak + PROCESS_OVERHEAD
        learner, beside = self.learner(), self.beside_engine()
        return learner.peak + beside - learner.asleep, self.engine(gpu).peak + beside

    def beside_engine(self) -> int:
        """What a shared GPU holds that is not the engine's: a sleeping learner, and the sync's buffer."""
        buffer = max(BUCKET_BYTES, self._width * self.shape.embedding) * (self._config.cluster.mode == "ray")
        return self.learner().asleep + buffer + 2 * PROCESS_OVERHEAD

    def parked(self) -> int:
        """Main memory, over all nodes, for what leaves shared GPUs while the other pool has them."""
        rollout, learner = self._config.rollout, self._config.learner
        state = 12 * self.trainable if state_leaves_device(learner) else 0
        return state + (rollout.workers or 1) * self._width * self.parameters

    def learner(self) -> LearnerMemory:
        settings, width = self._config.learner, self._width
        stage, ranks = settings.zero_stage, settings.workers or 1
        share = 4 * self.trainable // ranks  # one fp32 copy of this rank's partition
        reference = self.parameters if needs_reference(self._config) and not self._adapters else 0
        weights = width * (self.parameters + self._adapters + reference) // (ranks if stage == 3 else 1)
        # Stage 1 keeps whole gradients, and in bf16 their fp32 sums beside them.
        gradients = self.trainable * (4 if width == 4 else 6) if stage == 1 else share
        optimizer, update, offloaded = 3 * share, 0 if (stage, width) == (2, 2) else share, 0
        if settings.offload_optimizer:
            optimizer, update = 0, 0
            offloaded = 5 * share  # AdamW's three, the sum of gradients, and the copy that AdamW reads
            gradients = gradients if stage == 1 else 0
        asleep = (
            weights + (0 if state_leaves_device(settings) else optimizer) + (0 if stage == 2 else gradients)
        )
        return LearnerMemory(weights, optimizer, gradients, self._activations(), update, offloaded, asleep)

    @property
    def layer_activations(self) -> int:
        """What one layer keeps of the largest micro-batch, for the backward pass."""
        shape = self.shape
        heads = (2 + shape.normed_heads) * (shape.query_width + shape.key_width)
        return self._width * self.row_tokens * (4 * shape.hidden + 4 * shape.inner + heads)

    def _activations(self) -> int:
        shape, tokens, width = self.shape, self.row_tokens, self._width
        recomputed = self._config.learner.recomputed_layers(shape.layers)
        whole = min(shape.layers - recomputed + 1, shape.layers)  # with the one that is being recomputed
        kept = whole * self.layer_activations + width * tokens * recomputed * shape.hidden
        logits = min(BUDGET_BYTES, 4 * tokens * shape.vocabulary)
        head_gradient = 0 if self._adapters else width * self.shape.embedding
        layer_gradient = width * tokens * 2 * shape.inner
        bucket = 4 * min(REDUCE_BUCKET, self.trainable)
        return kept + max(logits + head_gradient, layer_gradient) + bucket

    def engine(self, gpu: int | None) -> EngineMemory:
        """`gpu` is the device's whole memory, or None on a CPU."""
        rollout, shape, width = self._config.rollout, self.shape, self._width
        weights = width * self.parameters // rollout.tensor_parallel
        sequence, read = self.cache_per_token * self.longest, self._config.data.max_prompt_tokens
        if gpu and rollout.engine == "vllm":  # the tokens of a pass, as it chooses them
            read = 16384 if gpu >= 70 * GIB else 8192
        prompt = width * read * 4 * (shape.hidden + shape.inner)
        per_row = 3 * 4 * shape.vocabulary  # the logits, and the sampler's copies
        busiest = prompt + per_row * rollout.max_sequences
        if gpu is None:
            room = rollout.cpu_cache_gib * GIB
        else:
            assert rollout.gpu_memory is not None
            free = rollout.gpu_memory * gpu - weights
            room = free - busiest if rollout.engine == "vllm" else SLOT_CACHE_SHARE * free
        sequences = max(0, int(room // sequence))
        if rollout.engine == "vllm":  # it takes all of its share, where more short responses fit
            return EngineMemory(weights, max(int(room), sequence), busiest, sequences)
        slots = max(1, min(rollout.max_sequences, sequences))
        return EngineMemory(weights, slots * sequence, prompt + per_row * slots, sequences)

    def disk(self) -> Disk:
        rollout, run, checkpoint = self._config.rollout, self._config.run, self._config.checkpoint
        saves = (run.steps // checkpoint.every if checkpoint.every else 0) + checkpoint.final
        # The oldest goes only once the new one is whole.
        at_once = min(checkpoint.keep + 1, run.steps, run.steps if checkpoint.minutes else saves)
        saved_steps = run.steps // run.save_rollouts_every if run.save_rollouts_every else 0
        tokens = saved_steps * rollout.prompts_per_step * rollout.group_size * rollout.max_new_tokens
        return Disk(at_once * 12 * self.trainable, self._width * self.parameters, _SAVED_PER_TOKEN * tokens)
