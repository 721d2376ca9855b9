"""The settings of torch's GPU allocator.

Micro-batches differ in length, so fixed segments fragment, and a run can be out of memory with gigabytes
reserved. Expandable segments grow in place. They are switched on in the running process, and not through the
environment, because two things cannot use them:

- vLLM's tensor-parallel workers, whose all-reduce exports memory with cudaIpcGetMemHandle, which refuses
  them. Those workers are spawned, and so keep fixed segments.
- The buffer that a learner shares by CUDA IPC. torch would pass it by pidfd_getfd, which containers forbid.

vLLM's sleep cannot use them either, but switches them off itself while it fills its pool.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse

import torch


def use_expandable_segments() -> None:
    """Unless the user's own settings say otherwise."""
    options = _users_options()
    _apply(options if any(map(_names_segments, options)) else [*options, "expandable_segments:True"])


@contextmanager
def fixed_segments() -> Iterator[None]:
    """For memory that another process will map."""
    _apply([*filterfalse(_names_segments, _users_options()), "expandable_segments:False"])
    try:
        yield
    finally:
        use_expandable_segments()


def _users_options() -> list[str]:
    text = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
    return list(filter(str.strip, text.split(",")))


def _names_segments(option: str) -> bool:
    return "expandable_segments" in option


def _apply(options: list[str]) -> None:
    """torch resets every option that is left out."""
    torch._C._accelerator_setAllocatorSettings(",".join(options))  # noqa: SLF001
