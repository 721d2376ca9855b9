"""What `run.deterministic` asks of a worker's process."""

import os

import torch


def set_deterministic(wanted: bool, device: str) -> None:
    """Call it before the first operation on the device, and before vLLM is imported."""
    if wanted and device == "cuda":
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        # vLLM's cache, and so its batches, can differ from start to start with the GPU's free memory.
        os.environ["VLLM_BATCH_INVARIANT"] = "1"
    if wanted != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(wanted)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
