"""Proximal entropy: each token's entropy relative to its neighbours'. It needs torch alone."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_SAFE_SPREAD = 600.0  # float64 holds exp(-600) with room to spare


def proximal_entropy(
    entropies: Tensor, mask: Tensor | None = None, *, window: int = 101, tau: float = 1.0
) -> Tensor:
    """e_t = exp(H_t / τ) / Σ exp(H_k / τ) over the window centred on t, mirrored at the response's ends.

    `entropies` is [T] or [B, T]. `mask` marks one contiguous response per row, anywhere in the row; other
    places may hold NaN, and return 0. The result is on the input's device, in fp32 (fp64 for fp64 input),
    and carries no gradient.
    """
    return _each_response(response_entropy, entropies, mask, window, tau)


def proximal_weights(
    entropies: Tensor, mask: Tensor | None = None, *, window: int = 101, tau: float = 1.0
) -> Tensor:
    """c_t = T · e_t / Σ e_k, which averages 1 over each response. Arguments are as for `proximal_entropy`."""
    return _each_response(response_weights, entropies, mask, window, tau)


def response_entropy(entropies: Tensor, window: int, tau: float) -> Tensor:
    """e for one response, in float64."""
    scaled = entropies.double() / tau
    lowest, highest = (float(bound) for bound in scaled.aminmax())
    if not math.isfinite(highest - lowest):
        raise ValueError("a response's entropies are not all finite")
    if highest - lowest > _SAFE_SPREAD:
        log_sums = _window_sums(_reflect(scaled, window // 2), window, torch.logcumsumexp, torch.logaddexp)
        return (scaled - log_sums).exp()
    exponentials = (scaled - highest).exp()
    return exponentials / _window_sums(_reflect(exponentials, window // 2), window, torch.cumsum, torch.add)


def response_weights(entropies: Tensor, window: int, tau: float) -> Tensor:
    """c for one response, in float64."""
    e = response_entropy(entropies, window, tau)
    return e / e.mean()


def _reflect(values: Tensor, half: int) -> Tensor:
    """Extends both ends by `half`, going back and forth where the response is shorter than that."""
    length = len(values)
    if length > half:
        return torch.cat([values[1 : half + 1].flip(0), values, values[-half - 1 : -1].flip(0)])
    period = max(2 * (length - 1), 1)
    phase = torch.arange(-half, length + half) % period
    return values[torch.minimum(phase, period - phase)]


def _window_sums(
    values: Tensor,
    window: int,
    accumulate: Callable[[Tensor, int], Tensor],
    add: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Sums every window in linear time, and without subtracting, which would cancel small terms away.

    Cut into blocks of the window's length, a window is the tail of one block and the head of the next.
    """
    blocks = torch.nn.functional.pad(values, (0, window - len(values) % window)).view(-1, window)
    sums = accumulate(blocks[:-1].flip(1), 1).flip(1)
    sums[:, 1:] = add(sums[:, 1:], accumulate(blocks[1:, :-1], 1))
    return sums.view(-1)[: len(values) - window + 1]


def _each_response(
    rule: Callable[[Tensor, int, float], Tensor],
    entropies: Tensor,
    mask: Tensor | None,
    window: int,
    tau: float,
) -> Tensor:
    if not isinstance(window, int) or window < 1 or window % 2 == 0:
        raise ValueError(f"window must be a positive odd number, not {window!r}")
    if not 0 < tau < math.inf:
        raise ValueError(f"tau must be above 0 and finite, not {tau!r}")
    if entropies.ndim not in (1, 2):
        raise ValueError(f"entropies must be [T] or [B, T], not {list(entropies.shape)}")
    if mask is not None and mask.shape != entropies.shape:
        raise ValueError(f"mask is {list(mask.shape)} but entropies are {list(entropies.shape)}")
    rows = torch.atleast_2d(entropies.detach()).cpu()  # one transfer, in place of a device sync per row
    result = torch.zeros(rows.shape, dtype=torch.promote_types(rows.dtype, torch.float32))
    spans = [(0, rows.shape[1])] * len(rows) if mask is None or not mask.numel() else _spans(mask)
    for row, (start, stop) in enumerate(spans):
        if stop > start:
            result[row, start:stop] = rule(rows[row, start:stop], window, tau)
    return result.view(entropies.shape).to(entropies.device)


def _spans(mask: Tensor) -> list[tuple[int, int]]:
    marked = torch.atleast_2d(mask).bool()
    openings = marked.clone()
    openings[:, 1:] &= ~marked[:, :-1]
    if (broken := openings.count_nonzero(1) > 1).any():
        raise ValueError(f"the mask of row {int(broken.nonzero()[0])} is not one contiguous response")
    starts = marked.byte().argmax(1)
    return list(zip(starts.tolist(), (starts + marked.count_nonzero(1)).tolist(), strict=True))
