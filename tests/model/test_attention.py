from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch

from pepo_rl.model import attention
from pepo_rl.model.attention import Layout, attend_by_segment, attend_varlen
from tests.devices import PRETEND

SEGMENTS = np.array([(6, 0, 0), (9, 0, 6), (2, 0, 6), (1, 0, 0), (4, 17, 1), (3, 0, 0)], dtype=np.int32)
PARENTS = [-1, *range(14), 5, 15, -1, *range(17, 21), -1, 22, 23]  # the token before each, in its sequence
CPU = torch.device("cpu")


def masked_attention(query, key, value, visible):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1).double() for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) / query.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(2), value)


def flash_rules(
    query, key, value, query_edges, key_edges, max_q, max_k, *, window_size, enable_gqa, scale, align=1
):
    """FlashAttention 2's documented rules, standing in for a kernel that only a GPU has."""
    assert query_edges.dtype == key_edges.dtype == torch.int32 and enable_gqa
    assert (query_edges.diff().max(), key_edges.diff().max()) == (
        max_q,
        max_k,
    ) and query_edges.diff().min() > 0
    (left, right), outputs = window_size, []
    for (a, b), (c, d) in zip(pairwise(query_edges.tolist()), pairwise(key_edges.tolist()), strict=True):
        behind = torch.arange(b - a)[:, None] + align * ((d - c) - (b - a)) - torch.arange(d - c)
        visible = (behind >= -right) & ((behind <= left) | (left == -1))
        outputs.append(
            masked_attention(
                query[a:b].double() * (scale * query.shape[2] ** 0.5 if scale else 1),
                key[c:d],
                value[c:d],
                visible,
            )
        )
    return torch.cat(outputs).to(query.dtype)


def assert_matches_a_dense_mask(path, window, device=CPU, dtype=torch.float32, tolerance=1e-5):
    visible = torch.zeros(25, 25, dtype=torch.bool)
    for token in range(25):
        ancestor = token
        while ancestor >= 0 and visible[token].sum() != (window or -1):
            visible[token, ancestor], ancestor = True, PARENTS[ancestor]
    torch.manual_seed(0)
    *inputs, upstream = (
        torch.randn(25, heads, 64).to(device, dtype).requires_grad_() for heads in (6, 2, 2, 6)
    )
    outputs = path(*inputs, Layout(SEGMENTS, device), window), masked_attention(*inputs, visible.to(device))
    actual, expected = ([y.to(dtype), *torch.autograd.grad(y.to(dtype), inputs, upstream)] for y in outputs)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("window", [None, 1, 4, 100])
@pytest.mark.parametrize("path", [attend_by_segment, attend_varlen])
def test_each_token_sees_exactly_its_ancestors(monkeypatch, path, window):
    monkeypatch.setattr(attention, "varlen_attn", flash_rules)
    assert_matches_a_dense_mask(path, window)


def test_a_kernel_that_knows_no_grouped_heads_gets_them_repeated(monkeypatch):
    def older(query, key, value, *sizes, **options):
        assert query.shape[1] == key.shape[1] == value.shape[1]
        return flash_rules(query, key, value, *sizes, enable_gqa=True, **options)

    monkeypatch.setattr(attention, "varlen_attn", older)
    assert_matches_a_dense_mask(attend_varlen, 4)


def test_torch_accepts_the_variable_length_call():
    meta = torch.device("meta")
    query, key = (torch.empty(25, n, 64, device=meta, dtype=torch.bfloat16).requires_grad_() for n in (6, 2))
    attend_varlen(query, key, key, Layout(SEGMENTS, meta), 4).sum().backward()
    assert (query.grad.shape, key.grad.shape) == (query.shape, key.shape)


def test_the_self_check_passes_a_right_kernel_and_rejects_one_aligned_top_left(monkeypatch):
    check = attention.kernel_works.__wrapped__
    monkeypatch.setattr(attention, "varlen_attn", flash_rules)
    assert check(CPU, torch.bfloat16, 4, 64, 2)
    monkeypatch.setattr(attention, "varlen_attn", partial(flash_rules, align=0))
    with pytest.warns(UserWarning, match="relative error"):
        assert not check(CPU, torch.bfloat16, 4, 64, 2)


def test_a_device_without_the_kernel_falls_back_with_a_warning(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)  # takes the GPU's branches, where the kernel fails
    monkeypatch.setattr(attention, "kernel_works", attention.kernel_works.__wrapped__)

    def attend(query, key, value, layout, window):
        heads_first = (x.transpose(0, 1)[None] for x in (query, key, value))
        return attention._attend(None, *heads_first, None, layout=layout, sliding_window=window)[0][0]

    with pytest.warns(UserWarning, match="Variable-length attention failed"):
        assert_matches_a_dense_mask(attend, 4, dtype=torch.bfloat16, tolerance=0.05)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("window", [None, 4])
def test_both_paths_on_a_gpu(window):
    assert_matches_a_dense_mask(attend_varlen, window, torch.device("cuda"), torch.bfloat16, 0.05)
    assert_matches_a_dense_mask(attend_by_segment, window, torch.device("cuda"), tolerance=1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(PRETEND or not torch.cuda.is_available(), reason="needs a real GPU")
def test_long_segments_on_a_gpu_are_right_and_repeat_exactly_when_asked(request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    layout = Layout(np.array([(700, 0, 0), (2000, 0, 700), (1, 0, 700), (900, 0, 700)]), torch.device("cuda"))
    torch.manual_seed(0)
    *inputs, upstream = (torch.randn(3601, heads, 128).to("cuda", torch.bfloat16) for heads in (16, 8, 8, 16))

    def results(path, dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        output = path(*leaves, layout, None)
        return [output, *torch.autograd.grad(output, leaves, upstream.to(dtype))]

    first, again = (results(attend_varlen, torch.bfloat16) for _ in range(2))
    for ours, repeat, exact in zip(first, again, results(attend_by_segment, torch.float32), strict=True):
        assert torch.equal(ours, repeat) and (ours - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("right", [True, False])
def test_flash_attention_3_is_kept_only_if_it_passes_the_self_check(monkeypatch, right):
    def use(kernel):
        monkeypatch.setattr(attention, "varlen_attn", kernel)

    third = partial(flash_rules, align=int(right))
    monkeypatch.setattr(attention.importlib.util, "find_spec", lambda _: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.nn.attention, "activate_flash_attention_impl", lambda _: use(third))
    monkeypatch.setattr(torch.nn.attention, "restore_flash_attention_impl", lambda: use(flash_rules))
    comparison = partial(attention._compare, CPU, torch.bfloat16, 4, 64, 2)
    with nullcontext() if right else pytest.warns(UserWarning, match="FlashAttention 3 failed"):
        assert attention._third_flash_works(torch.device("cuda"), comparison) == right
    assert attention.varlen_attn is (third if right else flash_rules)
