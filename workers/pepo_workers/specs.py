"""What the driver tells a worker when it starts or connects. Reading these loads no engine."""

from dataclasses import dataclass

from pepo_rl.config import Config

BUCKET_BYTES = 64 << 20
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
