import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import create_function_from_signature

from pepo_rl.model import head, kernels, token_stats
from pepo_workers.determinism import avoid_unsuitable_kernels
from tests.devices import PRETEND
from tests.model.logit_checks import check_head, check_token_stats
from tests.pretend_cuda.patching import around
from tests.pretend_cuda.triton_launches import round_to_nearest

CPU = torch.device("cpu")


def check_kernels(device):
    assert token_stats.kernel_works(device) and head.kernel_works(device)
    for dtype, temperature in ((torch.float32, 0.6), (torch.bfloat16, 1.0)):
        check_token_stats(kernels.token_stats, dtype, 151_936, temperature, device)
        check_head(dtype, 3, 151_936, device)


def interpret():
    from triton.runtime import interpreter

    around(interpreter, "_convert_float")(round_to_nearest)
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
    avoid_unsuitable_kernels()
    check_kernels(torch.device("cuda", 0))


@pytest.mark.gpu
@pytest.mark.skipif(PRETEND or not torch.cuda.is_available(), reason="needs a real GPU")
def test_kernels_reach_rows_beyond_32_bit_offsets():
    rows, words = 2**31 // 151_936 + 8, 151_936
    logits = torch.randn(rows, words, device="cuda", dtype=torch.bfloat16)
    last, targets = logits[-2:].clone(), torch.randint(words, (rows,), device="cuda")
    stats = kernels.token_stats(logits, None, 0.6)
    expected = token_stats.plain_token_stats(last, None, 0.6)
    torch.testing.assert_close([x[-2:] for x in stats], list(expected), atol=1e-4, rtol=0)
    terms = torch.ones(rows, 4, device="cuda")
    terms[:, 0] = stats[1]
    kernels.logit_gradient_(logits, targets, terms, 0.6)
    head.plain_logit_gradient_(last, targets[-2:], terms[-2:], 0.6)
    torch.testing.assert_close(logits[-2:], last, atol=1e-8, rtol=0.02)


@pytest.mark.parametrize(
    ("capability", "dtype", "words"),
    [(80, torch.bfloat16, 151_936), (90, torch.bfloat16, 151_936), (90, torch.float32, 1)],
)
def test_real_launches_compile_ahead_of_time(monkeypatch, tmp_path, capability, dtype, words):
    """Triton specialises on the arguments: a last block of one word turns its integers into constants."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    target, compiled = GPUTarget("cuda", capability, 32), []
    backend = triton.compiler.make_backend(target)

    def compile_instead(kernel, *arguments, grid, warmup):
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments)
        _, *specialised = kernel._pack_args(backend, {}, *bound)
        compiled.append(triton.compile(triton.compiler.ASTSource(kernel, *specialised), target=target).asm)

    monkeypatch.setattr(triton.JITFunction, "run", compile_instead)
    logits = torch.zeros(2, words, dtype=dtype)
    for temperatures in (torch.ones(2), None):
        kernels.token_stats(logits, temperatures, 0.6)
    kernels.logit_gradient_(logits, torch.zeros(2, dtype=torch.int64), torch.zeros(2, 4), 0.6)
    assert len(compiled) == 5
    assert all(f".target sm_{capability}" in asm["ptx"] and asm["cubin"] for asm in compiled)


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
