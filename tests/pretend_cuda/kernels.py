"""Stand-ins for the kernels that a CPU lacks, or whose CPU form keeps other tensors for the backward pass."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from tests.pretend_cuda.memory import on_device, on_the_host

aten = torch.ops.aten


def on_cuda(operator):
    """What runs for this operator when its tensors are on the device."""
    if operator in _PRODUCTS:
        return partial(_summed_in_fp32, operator)
    return _STAND_INS.get(str(operator), operator)


def _summed_in_fp32(operator, *args, **kwargs):
    """As a tensor core does. It is also far faster than bf16 on most CPUs."""
    dtypes = {value.dtype for value in args if isinstance(value, Tensor)}
    if dtypes != {torch.bfloat16}:
        return operator(*args, **kwargs)
    return operator(*(x.float() if isinstance(x, Tensor) else x for x in args), **kwargs).bfloat16()


def _mm_with_out_dtype(left, right, out_dtype):
    assert left.dtype == right.dtype, "input dtypes must be the same"
    return (left.float() @ right.float()).to(out_dtype)


def _histc(values, *args, **kwargs):
    """CUDA's also counts integers."""
    return aten.histc(values.float(), *args, **kwargs).to(values.dtype)


def _flash_attention(query, key, value, query_edges, key_edges, scale, window):
    """[tokens, heads, size], by FlashAttention's rules: causality is aligned to the bottom right."""
    left, right = window
    assert query_edges.dtype == key_edges.dtype == torch.int32 and right == 0
    outputs, group = [], query.shape[1] // key.shape[1]
    for queries, keys in zip(pairwise(query_edges.tolist()), pairwise(key_edges.tolist()), strict=True):
        q = query[slice(*queries)].transpose(0, 1)
        k, v = (x[slice(*keys)].repeat_interleave(group, 1).transpose(0, 1) for x in (key, value))
        distance = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
        hidden = (distance < 0) | (distance > (left if left >= 0 else k.shape[1]))
        scores = q @ k.mT * (scale or q.shape[2] ** -0.5)
        outputs.append((scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(0, 1))
    return torch.cat(outputs)


class _VarlenAttention(torch.autograd.Function):
    """Keeps what FlashAttention keeps: its inputs, its output and a log-normaliser for each query."""

    @staticmethod
    def forward(ctx, query, key, value, *settings):
        with on_the_host():
            output = _flash_attention(query.float(), key.float(), value.float(), *settings).to(query.dtype)
            log_normalisers = torch.empty(query.shape[:2])
        ctx.save_for_backward(query, key, value, on_device.add(output), on_device.add(log_normalisers))
        ctx.settings = settings
        return output

    @staticmethod
    def backward(ctx, upstream):
        saved = ctx.saved_tensors[:3]
        with on_the_host(), torch.enable_grad(), _unhooked():
            inputs = [x.detach().float().requires_grad_() for x in saved]
            gradients = torch.autograd.grad(
                _flash_attention(*inputs, *ctx.settings), inputs, upstream.float()
            )
            gradients = [gradient.to(upstream.dtype) for gradient in gradients]
        return *map(on_device.add, gradients), None, None, None, None


def _unhooked():
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)


def varlen_attention(
    query, key, value, query_edges, key_edges, longest_query, longest_key, _, scale, window, *__
):
    """In place of the operator behind torch's `varlen_attn`, whose own checks of the arguments still run."""
    if not all(map(on_device.holds, (query, key, value, query_edges, key_edges))):
        raise NotImplementedError("Could not run 'aten::_flash_attention_forward' on the 'CPU' backend")
    assert query.dtype in (torch.float16, torch.bfloat16), "FlashAttention only supports fp16 and bf16"
    assert longest_query >= query_edges.diff().max() and longest_key >= key_edges.diff().max()
    return _VarlenAttention.apply(query, key, value, query_edges, key_edges, scale, window), None, None


class _FusedRMSNorm(torch.autograd.Function):
    """CUDA's keeps its input and one scale a row, where the CPU's keeps three fp32 copies."""

    @staticmethod
    def forward(ctx, x, weight, epsilon):
        with on_the_host():
            scales = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
            output = (x.float() * scales * weight.float()).to(x.dtype)
        ctx.save_for_backward(x, weight, on_device.add(scales))
        return on_device.add(output)

    @staticmethod
    def backward(ctx, upstream):
        x, weight, scales = ctx.saved_tensors
        with on_the_host():
            normed, weighted = x.float() * scales, upstream.float() * weight.float()
            d_x = ((weighted - normed * (weighted * normed).mean(-1, keepdim=True)) * scales).to(x.dtype)
            d_weight = (upstream.float() * normed).flatten(0, -2).sum(0).to(weight.dtype)
        return on_device.add(d_x), on_device.add(d_weight), None


def fused_rms_norm(x, normalized_shape, weight, eps):
    if not on_device.holds(weight):
        raise RuntimeError(
            "rms_norm: Expected all tensors to be on the same device, but found cuda:0 and cpu"
        )
    assert tuple(normalized_shape) == x.shape[-1:]
    return _FusedRMSNorm.apply(x, weight, eps)


_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default}
_STAND_INS = {"aten.mm.dtype": _mm_with_out_dtype, "aten.histc.default": _histc}
