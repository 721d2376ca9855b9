"""What the driver and its workers both know. Reading it loads no engine."""

from dataclasses import dataclass

from pepo_rl.config import Config, LearnerConfig

REDUCE_BUCKET = 50_000_000  # elements; DeepSpeed's default allocates ten times that in every backward pass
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


@dataclass(frozen=True)
class LearnerSpec:
    config: Config
    path: str
    device: str  # cpu or cuda
    rank: int
    ranks: int
    store: str  # where the ranks meet


@dataclass(frozen=True)
class Link:
    """The weight sync's process group. The sender is rank 0."""

    store: str  # where its members meet
    size: int
    backend: str  # nccl, gloo, or memory for pools that share one machine's devices
    dtype: str
    buckets: tuple[Bucket, ...]


def state_leaves_device(config: LearnerConfig) -> bool:
    """While an engine has a shared GPU. Only stage 2 can move AdamW's in bf16; LoRA's is not worth moving."""
    return config.zero_stage == 2 and not (config.offload_optimizer or config.lora_rank)
