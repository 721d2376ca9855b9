"""Triton versions of the passes over logits. Each reads them once. Imported only on a GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096  # words per program: splitting rows fills the device even when few sequences are decoding


@triton.jit
def tile_stats_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    partials: tl.tensor,  # [B, tiles, 4]
    row_stride: tl.tensor,
    word_stride: tl.tensor,
    words: tl.tensor,
    entropy_scale: tl.tensor,
    PER_ROW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(words, TILE)
    program = tl.program_id(0).to(tl.int64)
    row, word = program // tiles, program % tiles * TILE + tl.arange(0, TILE)
    x = tl.load(logits + row * row_stride + word * word_stride, word < words, float("-inf")).to(tl.float32)
    peak = tl.max(x, 0)
    shifted = x - tl.where(peak == float("-inf"), 0.0, peak)
    scaled = shifted * entropy_scale
    weights = tl.exp(scaled)
    total = tl.sum(weights, 0)
    sampled_total = total
    if PER_ROW:
        temperature = tl.load(temperatures + row).to(tl.float32)
        sampled_total = tl.sum(tl.exp(shifted * (1.0 / tl.where(temperature == 0, 1.0, temperature))), 0)
    tl.store(partials + program * 4, peak)
    tl.store(partials + program * 4 + 1, total)
    tl.store(partials + program * 4 + 2, tl.sum(weights * tl.where(weights == 0, 0.0, scaled), 0))
    tl.store(partials + program * 4 + 3, sampled_total)


@triton.jit
def merge_stats_kernel(
    partials: tl.tensor,
    temperatures: tl.tensor,
    entropies: tl.tensor,
    log_normalisers: tl.tensor,
    tiles: tl.tensor,
    entropy_scale: tl.tensor,
    PER_ROW: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    row, tile = tl.program_id(0).to(tl.int64), tl.arange(0, TILES)
    parts, real = partials + (row * tiles + tile) * 4, tile < tiles
    peaks = tl.load(parts, real, float("-inf"))
    totals, moments = tl.load(parts + 1, real, 0.0), tl.load(parts + 2, real, 0.0)
    peak = tl.max(peaks, 0)
    shifts = (peaks - peak) * entropy_scale
    weights = tl.exp(shifts)
    total = tl.sum(weights * totals, 0)
    moment = tl.sum(weights * (moments + totals * tl.where(weights == 0, 0.0, shifts)), 0)
    tl.store(entropies + row, tl.log(total) - moment / total)
    scale = entropy_scale
    if PER_ROW:
        temperature = tl.load(temperatures + row).to(tl.float32)
        scale = 1.0 / tl.where(temperature == 0, 1.0, temperature)
    sampled_total = tl.sum(tl.exp((peaks - peak) * scale) * tl.load(parts + 3, real, 0.0), 0)
    tl.store(log_normalisers + row, peak * scale + tl.log(sampled_total))


@triton.jit
def logit_gradient_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    terms: tl.tensor,  # [N, 4]
    words: tl.tensor,
    scale: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(words, TILE)
    program = tl.program_id(0).to(tl.int64)
    row, word = program // tiles, program % tiles * TILE + tl.arange(0, TILE)
    places = logits + row * words + word
    logprobs = tl.load(places, word < words, float("-inf")).to(tl.float32) * scale - tl.load(terms + row * 4)
    probabilities = tl.exp(logprobs)
    hit, base = tl.load(terms + row * 4 + 1), tl.load(terms + row * 4 + 2)
    slope = tl.load(terms + row * 4 + 3)
    gradient = probabilities * (base + slope * tl.where(probabilities == 0, 0.0, logprobs))
    tl.store(places, gradient + tl.where(word == tl.load(targets + row), hit, 0.0), word < words)


def token_stats(
    logits: Tensor, temperatures: Tensor | None, entropy_temperature: float
) -> tuple[Tensor, Tensor]:
    """As `token_stats.plain_token_stats`."""
    rows, words = logits.shape
    tiles, scale, per_row = triton.cdiv(words, TILE), 1 / entropy_temperature, temperatures is not None
    partials = logits.new_empty(rows, tiles, 4, dtype=torch.float32)
    entropies, log_normalisers = partials.new_empty(rows), partials.new_empty(rows)
    temperatures = partials if temperatures is None else temperatures.contiguous()  # unread unless per_row
    with torch.cuda.device_of(logits):
        tile_stats_kernel[(rows * tiles,)](
            logits, temperatures, partials, *logits.stride(), words, scale, per_row, TILE
        )
        merge_stats_kernel[(rows,)](
            partials, temperatures, entropies, log_normalisers, tiles, scale, per_row, _padded(tiles)
        )
    return entropies, log_normalisers


def logit_gradient_(logits: Tensor, targets: Tensor, terms: Tensor, temperature: float) -> None:
    """As `head.plain_logit_gradient_`."""
    assert logits.is_contiguous() and targets.is_contiguous() and terms.is_contiguous()
    rows, words = logits.shape
    with torch.cuda.device_of(logits):
        logit_gradient_kernel[(rows * triton.cdiv(words, TILE),)](
            logits, targets, terms, words, 1 / temperature, TILE
        )


def _padded(tiles: int) -> int:
    return max(64, triton.next_power_of_2(tiles))  # one compiled size serves up to 262,144 words
