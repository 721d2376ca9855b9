import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from pepo_rl.model import head, kernels, token_stats
from tests.model.logit_checks import check_head, check_token_stats

CPU = torch.device("cpu")


def check_kernels(device):
    assert token_stats.kernel_works(device) and head.kernel_works(device)
    for dtype, temperature in ((torch.float32, 0.6), (torch.bfloat16, 1.0)):
        check_token_stats(kernels.token_stats, dtype, 151_936, temperature, device)
        check_head(dtype, 3, 151_936, device)


def interpret():
    from triton.runtime import interpreter

    def convert(data, source, target, rounding):
        """The interpreter truncates to bf16, where a GPU rounds to nearest."""
        if target != triton.language.bfloat16:
            return truncate(data, source, target, rounding)
        return torch.tensor(data).bfloat16().view(torch.uint16).numpy()

    truncate, interpreter._convert_float = interpreter._convert_float, convert
    head._passes_for = lambda _: (kernels.token_stats, kernels.logit_gradient_)
    head.BLOCK_BYTES = 2**19
    check_kernels(CPU)


def test_kernels_match_fp64_in_the_interpreter():
    command = [sys.executable, "-c", "from tests.model.test_kernels import interpret; interpret()"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}  # read when Triton is imported
    subprocess.run(command, check=True, env=environment, cwd=Path(__file__).parents[2])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_kernels_match_fp64_on_a_gpu():
    check_kernels(torch.device("cuda", 0))


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("kernel", "types", "constants"),
    [
        ("tile_stats_kernel", "*bf16 *fp32 *fp32 i32 i32 i32 fp32", (True, kernels.TILE)),
        ("tile_stats_kernel", "*fp32 *fp32 *fp32 i32 i32 i32 fp32", (False, kernels.TILE)),
        ("merge_stats_kernel", "*fp32 *fp32 *fp32 *fp32 i32 fp32", (True, 64)),
        ("merge_stats_kernel", "*fp32 *fp32 *fp32 *fp32 i32 fp32", (False, 64)),
        ("logit_gradient_kernel", "*bf16 *i64 *fp32 i32 fp32", (kernels.TILE,)),
    ],
)
def test_kernels_compile_ahead_of_time(monkeypatch, tmp_path, capability, kernel, types, constants):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, types = getattr(kernels, kernel), types.split()
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    values = dict(zip(kernel.arg_names[len(types) :], constants, strict=True))
    source = triton.compiler.ASTSource(kernel, signature, values)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert f".target sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]


def slightly_wrong(logits, temperatures, entropy_temperature):
    return token_stats.plain_token_stats(logits, temperatures, entropy_temperature * 1.001)


def broken(*_):
    raise RuntimeError("no compiler")


@pytest.fixture
def pretend_gpu(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    for module in (token_stats, head):
        monkeypatch.setattr(module, "kernel_works", functools.cache(module.kernel_works.__wrapped__))


@pytest.mark.parametrize("fault", [slightly_wrong, broken])
def test_faulty_token_statistics_fall_back_with_one_warning(monkeypatch, pretend_gpu, fault):
    monkeypatch.setattr(kernels, "token_stats", fault)
    with pytest.warns(UserWarning, match="token statistics failed its self-check") as warnings:
        token_stats.warm_up(CPU)
        check_token_stats(token_stats.token_stats, torch.float32, 1000, 1.0)
    assert len(warnings) == 1


@pytest.mark.parametrize("fault", [lambda *_: None, broken])
def test_a_faulty_gradient_kernel_falls_back_with_a_warning(monkeypatch, pretend_gpu, fault):
    monkeypatch.setattr(kernels, "token_stats", token_stats.plain_token_stats)
    monkeypatch.setattr(kernels, "logit_gradient_", fault)
    with pytest.warns(UserWarning, match="head's gradient failed its self-check"):
        check_head(torch.float32, 8, 1000)
