"""Named tensors in groups of bounded size."""

import math
from collections.abc import Iterable

from torch import Tensor

from pepo_rl.model.dtypes import DTYPES
from pepo_workers.specs import Bucket

BUCKET_BYTES = 64 << 20  # of a sync
SHARD_BYTES = 1 << 30  # of a checkpoint's file

Weight = tuple[str, Tensor]


def plan_buckets(shapes: Iterable[tuple[str, tuple[int, ...]]], dtype: str, limit: int) -> tuple[Bucket, ...]:
    """In order. A tensor above the limit has a bucket of its own."""
    buckets: list[Bucket] = []
    room = 0
    for name, shape in shapes:
        size = math.prod(shape) * DTYPES[dtype].itemsize
        if size > room:
            buckets.append(())
            room = limit
        buckets[-1] += ((name, shape),)
        room -= size
    return tuple(buckets)


def sizes(bucket: Bucket) -> list[int]:
    """Each tensor's number of elements."""
    return [math.prod(shape) for _, shape in bucket]
