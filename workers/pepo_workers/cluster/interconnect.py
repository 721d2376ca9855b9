"""Says how fast the links between GPUs are. NCCL falls back on a slow one without a word."""

import logging

from pepo_rl.config.schema import LearnerConfig
from pepo_rl.model.dtypes import DTYPES
from pepo_workers.specs import Bucket, Link
from pepo_workers.sync.buckets import sizes

log = logging.getLogger(__name__)

_FALLBACK = (
    "NCCL may have fallen back from RDMA to TCP; with NCCL_DEBUG=INFO the workers' logs then show NET/Socket"
)
# Seconds that are worth a warning, and bytes a second. NVLink and RDMA carry several times these.
_SLOW_SYNC, _SLOW_BROADCAST = 5, 2e9
_SLOW_REDUCTION, _SLOW_ALL_REDUCE = 0.5, 8e9


def report_reduction(bandwidth: float, buckets: tuple[Bucket, ...], config: LearnerConfig) -> None:
    """`bandwidth` is that of an all-reduce among the learners, and `buckets` are the whole model."""
    log.info("The learners sum gradients at %.1f GB/s", bandwidth / 1e9)
    size = 4 * _count(buckets)
    if config.lora_rank or bandwidth >= _SLOW_ALL_REDUCE or size / bandwidth <= _SLOW_REDUCTION:
        return
    log.warning(
        "the learners' interconnect is slow: the gradient's %.1f GB take about %.1f s, after every %s. "
        "Between nodes, %s",
        size / 1e9,
        size / bandwidth,
        "update" if config.zero_stage == 1 else "micro-batch (with learner.zero_stage=1, once an update)",
        _FALLBACK,
    )


def report_sync(link: Link, seconds: float) -> None:
    size = DTYPES[link.dtype].itemsize * _count(link.buckets)
    if seconds > _SLOW_SYNC and size / seconds < _SLOW_BROADCAST:
        log.warning("the first sync took %.0f s for %.1f GB, so %s", seconds, size / 1e9, _FALLBACK)


def _count(buckets: tuple[Bucket, ...]) -> int:
    return sum(sum(sizes(bucket)) for bucket in buckets)
