"""Logprobs and entropies from hidden states, in bounded memory.

The vocabulary is cut into blocks, not the tokens. Each block of the weight's gradient is then one matrix
product, summed in fp32 and rounded once, so bf16 needs no fp32 copy of that gradient. Logits are
never rounded to bf16, in which one of 20 is off by up to 0.06 before the temperature divides it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pepo_rl.model import token_stats
from pepo_rl.model.backbone import indices
from pepo_rl.model.products import project, uses_onednn
from pepo_rl.model.self_check import noise, passes
from pepo_rl.records import SamplingMask

BUDGET_BYTES = 896 * 2**20  # leaves room under 1 GiB for scratch tiles and the matrix library's buffers
BLOCK_BYTES = 256 * 2**20
_OUTSIDE = -1e6  # the logit of a word outside the set. A block of −inf alone would have no normaliser


def fp32_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """[N, H], [V, H] → [N, V]."""
    if hidden.device.type == "cuda" and hidden.dtype != torch.float32:
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    return project(hidden.float(), weight.float())


@dataclass(frozen=True)
class Projection:
    """What a family does to its head's output: logits = cap · tanh(scale · output / cap)."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> Self:
        """The probe checks this reading against the model's own forward pass."""

        def given(name: str) -> Any:
            return getattr(config.get_text_config(), name, None)  # MiniCPM3's scale is a property

        scale = (given("logit_scale") or given("lm_head_multiplier") or 1) / (given("logits_scaling") or 1)
        return cls(scale, given("final_logit_softcapping") or given("logits_soft_cap"))

    def __call__(self, output: Tensor) -> Tensor:
        """In place."""
        output = output if self.scale == 1 else output.mul_(self.scale)
        return _capped(output, self.cap)


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


class Head(nn.Module):
    """Shares the model's output weights: ZeRO 3 gathers a parameter only for a module that owns it."""

    def __init__(
        self, weight: nn.Parameter, bias: nn.Parameter | None = None, projection: Projection | None = None
    ) -> None:
        super().__init__()
        self.weight, self.bias, self._projection = weight, bias, projection or Projection()

    @classmethod
    def of(cls, model: Any) -> Self:
        layer = model.get_output_embeddings()
        return cls(layer.weight, layer.bias, Projection.of(model.config))

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor,
        temperature: float,
        mask: SamplingMask | None = None,
        whole: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """[N, H], [N] → logprobs within the mask, then entropies and logprobs over the whole vocabulary.

        All are fp32, of logits / temperature, and differentiable. With a mask, the last two need `whole`.
        """
        weight: Tensor = self.weight
        scale, cap = self._projection.scale, self._projection.cap
        if self.bias is not None:  # as one more column
            weight = torch.cat([weight, self.bias[:, None]], 1)
            hidden = nn.functional.pad(hidden, (0, 1), value=1.0)
        settings, training = (temperature / scale, cap and cap / scale), torch.is_grad_enabled()
        if mask is None:
            logprobs, entropies = _BlockedHead.apply(hidden, weight, targets, *settings, training, None)
            return logprobs, entropies, logprobs

        unmasked, sets = mask.sizes == 0, _Sets(mask, hidden.device)
        wanted = unmasked | whole
        wanted[0] |= not len(sets.tokens)  # the result must lead back through the weight
        logprobs = entropies = within = hidden.new_zeros(len(targets), dtype=torch.float32)
        if len(rows := indices(np.flatnonzero(wanted), hidden.device)):
            scores = _BlockedHead.apply(hidden[rows], weight, targets[rows], *settings, training, None)
            logprobs, entropies = (within.index_put((rows,), values) for values in scores)
        if len(rows := sets.tokens):  # a token that was alone in its set keeps a logprob of 0
            places = torch.searchsorted(sets.words, targets[rows])
            values, _ = _BlockedHead.apply(hidden[rows], weight, places, *settings, False, sets)
            within = within.index_put((rows,), values)
        return (
            torch.where(torch.tensor(unmasked, device=hidden.device), logprobs, within),
            entropies,
            logprobs,
        )


class _Sets:
    """A mask's sets of two or more, as places in a table of their `tokens` by the `words` in any of them."""

    def __init__(self, mask: SamplingMask, device: torch.device) -> None:
        tokens = np.flatnonzero(mask.sizes > 1)
        words, columns = np.unique(mask.ids, return_inverse=True)
        rows, order = np.repeat(np.arange(len(tokens)), mask.sizes[tokens]), np.argsort(columns)
        self.tokens, self.words = indices(tokens, device), indices(words, device)
        self._columns, self._places = columns[order], indices(np.stack([rows, columns])[:, order], device)

    def keep_only_(self, logits: Tensor, block: slice) -> Tensor:
        first, last = np.searchsorted(self._columns, [block.start, block.stop])
        places = self._places[0, first:last], self._places[1, first:last] - block.start
        kept = logits[places]
        return logits.fill_(_OUTSIDE).index_put_(places, kept)


class _BlockedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        cap: float | None,
        training: bool,
        sets: _Sets | None,
    ) -> tuple[Tensor, Tensor]:
        block_stats, _ = _passes_for(hidden)
        room = BUDGET_BYTES - BLOCK_BYTES - 8 * hidden.numel()  # the last is for the hidden states' gradient
        room -= BLOCK_BYTES // 2 * (hidden.dtype != torch.float32)  # a block's gradient, rounded
        room -= BLOCK_BYTES * bool(cap)  # its derivative
        ctx.kept, stats = {}, []
        chosen = hidden.new_full(targets.shape, torch.nan, dtype=torch.float32)  # unless the target is a word
        for block, words in _blocks(hidden, weight, sets):
            logits = _block_logits(hidden, weight[words], cap, sets, block)
            stats.append(torch.stack(block_stats(logits, None, temperature)))
            places, inside = _locate(targets - block.start, logits)
            chosen = torch.where(inside, logits.gather(1, places)[:, 0], chosen)
            if training and logits.nbytes <= room:
                ctx.kept[block.start] = logits
                room -= logits.nbytes
            del logits  # before the next block is allocated

        block_entropies, block_normalisers = torch.stack(stats, 1)  # each [blocks, N]
        log_normalisers, log_shares = block_normalisers.logsumexp(0), block_normalisers.log_softmax(0)
        entropies = (log_shares.exp() * (block_entropies - log_shares)).sum(0)
        ctx.save_for_backward(hidden, weight, targets, log_normalisers, entropies)
        ctx.temperature, ctx.cap, ctx.sets = temperature, cap, sets
        return chosen / temperature - log_normalisers, entropies

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor, d_entropies: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, log_normalisers, entropies = ctx.saved_tensors
        _, logit_gradient_ = _passes_for(hidden)
        # With z = logits / temperature: ∂logprob/∂z = onehot − p, and ∂H/∂z = −p (log p + H).
        hit, slope = d_logprobs / ctx.temperature, -d_entropies / ctx.temperature
        terms = torch.stack([log_normalisers, hit, slope * entropies - hit, slope], 1)
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        allocate = torch.zeros_like if ctx.sets else torch.empty_like
        d_weight = allocate(weight) if ctx.needs_input_grad[1] else None
        for block, words in _blocks(hidden, weight, ctx.sets):
            part = weight[words]
            # Popped because it is overwritten: a second backward pass must compute it again.
            if (logits := ctx.kept.pop(block.start, None)) is None:
                logits = _block_logits(hidden, part, ctx.cap, ctx.sets, block)
            flatness = (logits / ctx.cap).square_() if ctx.cap else None  # tanh′ = 1 − tanh²
            logit_gradient_(logits, targets - block.start, terms, ctx.temperature)
            if flatness is not None:
                logits.addcmul_(logits, flatness, value=-1)
            logits = logits.to(hidden.dtype)
            d_hidden += project(logits, part.T)
            if d_weight is not None and (ctx.sets or uses_onednn(hidden)):
                d_weight[words] = project(hidden.T, logits.T).T
            elif d_weight is not None:
                torch.mm(logits.T, hidden, out=d_weight[block])
            del logits, flatness, part
        return d_hidden.to(hidden.dtype), d_weight, None, None, None, None, None


def plain_logit_gradient_(logits: Tensor, targets: Tensor, terms: Tensor, temperature: float) -> None:
    """Overwrites [N, V] logits with p · (base + slope · log p), plus `hit` at each target among them.

    `terms` is [N, 4]: log-normaliser, hit, base, slope.
    """
    step = token_stats.tile_rows(logits)
    scratch = terms.new_empty(2, step, logits.shape[1])
    log_normalisers, hits, bases, slopes = terms.split(1, dim=1)
    places, inside = _locate(targets, logits)
    hits, slopes = hits * inside[:, None], slopes / token_stats.BITS_PER_NAT
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        tile = logits[rows]
        logprobs, gradient = scratch[:, : len(tile)]
        torch.add(-log_normalisers[rows], tile.float(), alpha=1 / temperature, out=logprobs)
        torch.exp2(logprobs.mul_(token_stats.BITS_PER_NAT).clamp_(min=token_stats.FLOOR), out=gradient)
        gradient.mul_(logprobs.mul_(slopes[rows]).add_(bases[rows]))
        tile.copy_(gradient.scatter_add_(1, places[rows], hits[rows]))  # 1 − p is taken before rounding


def _blocks(hidden: Tensor, weight: Tensor, sets: _Sets | None) -> list[tuple[slice, slice | Tensor]]:
    """Each block's columns, and its rows of the weight. With `sets` those are copies, and take room."""
    height = len(hidden) + 2 * weight.shape[1] * bool(sets)
    width = max(1, BLOCK_BYTES // (height * 4 * 128)) * 128  # aligned for a GPU
    blocks = [slice(start, start + width) for start in range(0, len(sets.words if sets else weight), width)]
    return [(block, sets.words[block] if sets else block) for block in blocks]


def _block_logits(
    hidden: Tensor, part: Tensor, cap: float | None, sets: _Sets | None, block: slice
) -> Tensor:
    logits = _capped(fp32_logits(hidden, part), cap)
    return sets.keep_only_(logits, block) if sets else logits


def _locate(targets: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """A valid [N, 1] column for each target, and whether the target really is in this block."""
    places = targets.clamp(0, logits.shape[1] - 1)
    return places[:, None], places == targets


def _passes_for(hidden: Tensor) -> tuple[Callable[..., tuple[Tensor, Tensor]], Callable[..., None]]:
    if hidden.is_cuda and token_stats.kernel_works(hidden.device) and kernel_works(hidden.device):
        from pepo_rl.model import kernels

        return kernels.token_stats, kernels.logit_gradient_
    return token_stats.plain_token_stats, plain_logit_gradient_


@cache
def kernel_works(device: torch.device) -> bool:
    return passes("The Triton kernel for the head's gradient", partial(_compare, device))


def _compare(device: torch.device) -> None:
    from pepo_rl.model import kernels

    targets = torch.tensor([-5, 7000, 10_000], device=device)
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 1e-2)):
        expected = 4 * noise(3, 10_000, seed=0, device=device, dtype=dtype)
        expected[1, :5000] = -torch.inf
        terms = noise(3, 4, seed=1, device=device)
        terms[:, 0] = (expected.float() / 0.6).logsumexp(1)
        actual = expected.clone()
        kernels.logit_gradient_(actual, targets, terms, 0.6)
        plain_logit_gradient_(expected, targets, terms, 0.6)
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=tolerance)
