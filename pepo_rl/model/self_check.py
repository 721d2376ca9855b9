"""A GPU kernel is used only after it has agreed with plain torch on that device."""

import warnings
from collections.abc import Callable

import torch


def passes(kernel: str, comparison: Callable[[], None]) -> bool:
    """Runs a comparison that raises on a difference. Any failure, in import and compilation too, warns."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            comparison()
    except Exception as error:
        warnings.warn(f"{kernel} failed its self-check; using a slower way: {error!r}", stacklevel=2)
        return False
    return True


def noise(*shape: int, seed: int, device: torch.device, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Normal samples that leave the global random state alone."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(device, dtype)
