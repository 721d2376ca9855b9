"""What the driver and its workers both know. Reading it loads no engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pepo_rl.config import Config, LearnerConfig

REDUCE_BUCKET = 50_000_000  # elements; DeepSpeed's default allocates ten times that in every backward pass
CHECKPOINT_SHARE = 0.25  # of a node's RAM, for what its learners have yet to write
SLOT_CACHE_SHARE = 0.8  # of what the transformers engine has on a GPU; the rest is for logits and activations

Bucket = tuple[tuple[str, tuple[int, ...]], ...]  # names and shapes


@dataclass(frozen=True)
class EngineSpec:
    kind: str  # vllm or transformers
    path: str
    dtype: str
    device: str  # cpu or cuda
    stop_ids: tuple[int, ...]
    max_length: int  # of a prompt and its response
    entropy_temperature: float
    max_sequences: int
    tensor_parallel: int
    gpu_memory: float
    cpu_cache_gib: float
    sleeps: bool  # it hands its device's memory to a learner between steps
    deterministic: bool = False
    draft_tokens: int = 0
    vllm_args: Mapping[str, Any] = field(default_factory=dict)
    recurrent: bool = False  # some of the model's layers carry state
    beside_learner: bool = False  # in one process
    stop_strings: tuple[str, ...] = ()


@dataclass(frozen=True)
class LearnerSpec:
    config: Config
    path: str
    device: str  # cpu or cuda
    rank: int
    ranks: int
    store: str  # where the ranks meet
    reference: bool = False  # something besides loss.kl may ask for the initial policy
    folder: str = "."  # the driver's, from which loss.function is found


@dataclass(frozen=True)
class Link:
    """The weight sync's process group. The sender is rank 0."""

    store: str  # where its members meet
    size: int
    backend: str  # nccl or gloo; for pools that take turns, ipc on one device or memory on one node
    dtype: str
    buckets: tuple[Bucket, ...]
    keeps: bool = False  # a broadcast leaves a copy in main memory, for an engine that is replaced

    def pair(self, rank: int) -> "Link":
        """Over ipc, each receiver has a sender of its own."""
        return replace(self, store=f"{self.store}-{rank}", size=2)


def state_leaves_device(config: LearnerConfig) -> bool:
    """While an engine has a shared GPU. Only stage 2 can move AdamW's in bf16; LoRA's is not worth moving."""
    return config.zero_stage == 2 and not (config.offload_optimizer or config.lora_rank)


def streams(config: Config, shared: bool, credit_needs_batch: bool) -> bool:
    """Whether the learners begin on finished groups while the engines generate the rest."""
    needs_batch = credit_needs_batch or config.advantage.name == "tracker" or config.loss.anchor == "learner"
    return config.run.stream and not (shared or needs_batch or config.run.deterministic)
