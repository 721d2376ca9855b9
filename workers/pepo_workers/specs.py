"""What the driver and its workers both know. Reading it loads no engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pepo_rl.config.schema import Config, LearnerConfig

REDUCE_BUCKET = 50_000_000  # elements; DeepSpeed's default allocates ten times that in every backward pass
CHECKPOINT_SHARE = 0.25  # of a node's RAM, for what its learners have yet to write
SLOT_CACHE_SHARE = 0.8  # of what the transformers engine has on a GPU; the rest is for logits and activations
NODE_GPUS = 8  # where a cluster is only planned for
CONNECT_SECONDS = 600
GAVE_UP = "pepo gave up: "  # begins the line that a worker logs before it ends itself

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
    masks: bool = False  # it returns each token's sampling mask
    several_turns: bool = False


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


def not_connected(who: str, backend: str) -> str:
    return (
        f"{who} did not connect by {backend} within {CONNECT_SECONDS // 60} minutes. "
        "Between nodes, look for a firewall, or a wrong NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME; "
        "within one, try NCCL_P2P_DISABLE=1. With NCCL_DEBUG=INFO the workers' logs say more"
    )
