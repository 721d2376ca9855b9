"""Which device the tests use, and the marks that make `pytest -m gpu` the exactness suite for a GPU."""

import os

import pytest
import torch

GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0
DEVICE = "cuda" if GPUS else "cpu"
PRETEND = "PRETEND_GPUS" in os.environ  # they are those of tests/pretend_cuda
ALSO_ON_A_GPU = [pytest.mark.gpu] if GPUS else []  # for tests that a CPU can pass too
LONG_IF_PRETEND = pytest.mark.long if PRETEND else pytest.mark.slow  # where it is many times slower
ONLY_PRETEND = [pytest.mark.gpu, pytest.mark.skipif(not PRETEND, reason="needs the pretend device")]


def needs_gpus(count=1):
    return [pytest.mark.gpu, pytest.mark.skipif(count > GPUS, reason=f"needs {count} GPU(s)")]
