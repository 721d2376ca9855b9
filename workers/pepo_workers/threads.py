"""torch's threads on a CPU, where an engine and a learner may take turns in one process."""

import ctypes

import torch

_SOFT_PAUSE = 1


def release_threads() -> None:
    """Ends the calling thread's OpenMP team, which torch starts again when it is needed.

    With more threads than cores, even idle ones, OpenMP puts a team to sleep after each operation. A small
    model then spends as long on waking it as on arithmetic.
    """
    ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(_SOFT_PAUSE)  # noqa: SLF001
