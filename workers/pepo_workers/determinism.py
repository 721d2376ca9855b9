"""Which of torch's kernels a worker's process may use."""

import os

import torch

from pepo_rl.model.mkl import choose_mkl_kernels


def avoid_unsuitable_kernels() -> None:
    """Two of torch's defaults on a GPU. Neither changes anything on a CPU."""
    # The head's products sum over the vocabulary and over tokens, which must not be rounded on the way.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    # cuDNN's attention builds a plan for each new length, and every segment and decoding step has one.
    torch.backends.cuda.enable_cudnn_sdp(False)


def set_deterministic(wanted: bool, device: str) -> None:
    """Call it before the first operation on the device, and before vLLM is imported."""
    choose_mkl_kernels()
    if wanted and device == "cuda":
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        # vLLM's cache, and so its batches, can differ from start to start with the GPU's free memory.
        os.environ["VLLM_BATCH_INVARIANT"] = "1"
    if wanted != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(wanted)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
