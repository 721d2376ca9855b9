"""One suite for every engine, each in a process of its own."""

import itertools
import json
import os
from contextlib import contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pepo_rl.errors import RunError, UserError
from pepo_rl.model.files import ModelFiles
from pepo_rl.records import Request, Sampling
from pepo_workers.specs import EngineSpec, Link
from pepo_workers.sync.buckets import plan_buckets
from pepo_workers.sync.channel import Channel
from tests.devices import ALSO_ON_A_GPU, DEVICE, LONG_IF_PRETEND
from tests.processes import ProcessWorker
from tests.reference import (
    load,
    log_mass,
    nucleus,
    sampled_only,
    sampling_error,
    scores_across_versions,
    tempered,
)
from tests.tiny import END, EOS, plain_scores, save_tiny, tiny_model, tiny_tokenizer

pytestmark = [pytest.mark.slow, LONG_IF_PRETEND, *ALSO_ON_A_GPU]
PROMPT = np.random.default_rng(0).integers(0, 256, 150, dtype=np.int32)  # several cache blocks
ODD_DEFAULTS = {
    "do_sample": True,
    "temperature": 0.1,
    "top_k": 2,
    "repetition_penalty": 5.0,
    "max_new_tokens": 3,
}
SHAPE = {"num_attention_heads": 2, "num_key_value_heads": 1}  # vLLM's Qwen2 derives the head size
_keys = itertools.count()


class Bench:
    """An engine, stepped by the test, with the plain model that it should agree with."""

    def __init__(self, worker, kind, architecture, tied, folder, **settings):
        self.worker, self.architecture, self.tied, self.version = worker, architecture, tied, 0
        path = Path(save_tiny(folder / "model", architecture, tied=tied, **SHAPE))
        (path / "generation_config.json").write_text(json.dumps(ODD_DEFAULTS | {"eos_token_id": [EOS, END]}))
        self.model, stop_ids = load(path), ModelFiles(path).stop_ids
        spec = EngineSpec(kind, str(path), "fp32", DEVICE, stop_ids, 200, 0.8, 24, 1, 0.3, 0.05, sleeps=True)
        self.masks, self.models = settings.setdefault("masks", tied), {0: self.model}
        worker.call(_start, replace(spec, **settings)).result()
        self.runs_ahead = (kind, DEVICE) == ("vllm", "cuda")  # by one step
        assert not self.runs_ahead or self.do("model_runner") == "V2"
        # One tensor per bucket, so that q, k and v arrive apart.
        buckets = plan_buckets(((n, tuple(p.shape)) for n, p in self.model.named_parameters()), "fp32", 1)
        link = Link(str(folder / "link"), 2, "gloo" if tied else "memory", "fp32", buckets)
        joined = worker.call(_do, "connect", link, 1)
        self.channel = Channel(link, 0, torch.device("cpu"))
        joined.result()

    def do(self, method, *args):
        return self.worker.call(_do, method, *args).result()

    def submit(self, prompt, seeds, sampling):
        self.do("submit", [Request(key := next(_keys), prompt, tuple(seeds), sampling)])
        return key

    def drain(self):
        return dict(self.worker.call(_drain).result())

    def generate(self, prompt, seeds, sampling):
        key = self.submit(prompt, seeds, sampling)
        return self.drain()[key]

    def sync(self):
        """To a model in which every tensor differs."""
        self.version += 1
        self.model = tiny_model(self.architecture, tied=self.tied, seed=self.version, **SHAPE)
        for parameter in self.model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        self.models[self.version] = self.model
        received = self.worker.call(_do, "receive", self.version)
        self.channel.send([parameter.detach()] for parameter in self.model.parameters())
        assert received.result() == [self.channel.checksums()]

    def error(self, prompt, completions, temperature):
        rows = [vars(completion) | {"prompt_ids": prompt} for completion in completions]
        return sampling_error(self.model, rows, temperature or 1.0, 0.8).max()

    def assert_masks(self, prompt, completions, sampling):
        for completion in completions:
            mask = completion.mask
            assert bool(mask) == self.masks
            if mask and sampling.temperature and (sampling.top_p < 1 or sampling.top_k):
                row = sampled_only(vars(completion) | {"prompt_ids": prompt})
                sets = nucleus(
                    whole := tempered(self.model, row, sampling.temperature), *astuple(sampling)[2:]
                )
                assert mask.sizes.tolist() == sets.sum(1).tolist()
                listed = np.split(mask.ids, np.cumsum(mask.sizes[mask.sizes > 1]))[:-1]
                assert list(map(sorted, listed)) == [
                    np.flatnonzero(own).tolist() for own in sets if own.sum() > 1
                ]
                assert_allclose(
                    mask.logprobs, completion.logprobs - log_mass(whole, sets).detach().numpy(), atol=1e-3
                )

    def assert_straddle(self, prompt, completions, temperature):
        """Some began before the last sync, and went on after it with the cache that they had."""
        for completion in completions:
            row = vars(completion) | {"prompt_ids": prompt}
            plain = scores_across_versions(self.models.get, row, temperature, 0.8)
            assert_allclose([completion.logprobs, completion.entropies], plain, atol=1e-3)
            assert completion.policy_version == completion.policy_versions.min()
        assert any(set(own.policy_versions) == {self.version - 1, self.version} for own in completions)


_engine, _aside = None, []


def _start(_, spec):
    global _engine
    from pepo_workers.engines.runner import start_engine

    _engine = start_engine(spec)
    assert spec.device == "cpu" or torch.cuda.memory_allocated()


def _put_aside(_):
    _aside.append(_engine)


def _take_back(_):
    global _engine
    _engine = _aside.pop()


def _do(_, method, *args):
    value = getattr(_engine, method)
    return value(*args) if callable(value) else value


def _drain(_):
    finished = []
    for _ in range(2000):
        if not _engine.busy:
            return finished
        finished += _engine.step()
    raise AssertionError("the engine is making no progress")


def _pretend_triton_has_a_cpu_backend(_):
    """vLLM then picks its second model runner, whose kernels Triton's interpreter runs."""
    from triton.backends import backends

    backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False))
    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run this one kernel, which has a torch twin


@pytest.fixture(scope="module", autouse=True)
def loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    worker = ProcessWorker("engine", 0, tmp_path_factory.mktemp("logs"))
    yield worker
    worker.end()


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((kind, *model), id=f"{kind}-{model[0]}", marks=[pytest.mark.vllm] * (kind == "vllm"))
        for kind in ("transformers", "vllm")
        for model in (("qwen3", True), ("qwen2", False))
    ],
)
def bench(request, worker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    if DEVICE == "cuda":  # the allocator that lets vLLM sleep serves one engine per process
        worker = ProcessWorker("engine", 0, folder)
        request.addfinalizer(worker.end)
    bench = Bench(worker, *request.param, folder)
    yield bench
    bench.do("close")


def test_logprobs_and_entropies_are_exact_under_any_sampler_in_one_batch(bench):
    samplers = [Sampling(10, t, 0.6) for t in (0.6, 1.0, 1.3)] + [
        Sampling(10, 0.0),
        Sampling(10, 1.0, top_k=5),
    ]
    prompts = [PROMPT[: 150 - 29 * i] for i in range(5)]
    keys = [
        bench.submit(prompt, range(8), sampling) for prompt, sampling in zip(prompts, samplers, strict=True)
    ]
    finished = bench.drain()
    for key, prompt, sampling in zip(keys, prompts, samplers, strict=True):
        assert len(finished[key]) == 8 and bench.error(prompt, finished[key], sampling.temperature) < 1e-3
        bench.assert_masks(prompt, finished[key], sampling)


@pytest.mark.parametrize(("top_p", "top_k"), [(1.0, 0), (0.6, 0), (1.0, 6)])
def test_tokens_follow_the_samplers_distribution_whatever_the_models_defaults(bench, top_p, top_k):
    completions = bench.generate(PROMPT[:4], range(600), Sampling(1, 0.5, top_p, top_k))
    logits = bench.model(torch.tensor(PROMPT[None, :4])).logits[0, -1].detach()
    ranked, order = (logits / 0.5).softmax(0).sort(descending=True)
    kept = top_k or int((ranked.cumsum(0) - ranked < top_p).sum())
    ranks = order.argsort()[[int(completion.response_ids[0]) for completion in completions]]
    assert ranks.max() < kept
    observed = ranks.bincount(minlength=kept).cumsum(0) / 600
    assert (
        observed - (ranked[:kept] / ranked[:kept].sum()).cumsum(0)
    ).abs().max() < 0.08  # Kolmogorov, p = 0.001


def test_greedy_decoding_ignores_the_models_defaults(bench):
    [completion] = bench.generate(PROMPT, [0], Sampling(12, 0.0))
    ids = torch.tensor([*PROMPT, *completion.response_ids])
    assert bench.model(ids[None]).logits[0, 149:-1].argmax(1).tolist() == completion.response_ids.tolist()
    assert len(completion.response_ids) == 12


def test_every_declared_stop_id_ends_a_response_and_stays_in_it(bench):
    completions = bench.generate(PROMPT[:5], range(64), Sampling(40, 2.0))
    assert {c.response_ids[-1] for c in completions if c.finish_reason == "stop"} == {EOS, END}
    for completion in completions:
        assert not {EOS, END} & set(completion.response_ids[:-1].tolist())
        assert completion.finish_reason == "stop" or len(completion.response_ids) == 40


def test_a_seed_decides_a_response_whatever_else_is_in_the_batch(bench):
    sampling = Sampling(8, 1.3)
    first = [c.response_ids.tolist() for c in bench.generate(PROMPT, [5, 6, 2**63 - 1], sampling)]
    for length in range(20):  # more prompt tokens than one step takes
        bench.submit(np.roll(PROMPT, length + 1), [length], sampling)
    again = [c.response_ids.tolist() for c in bench.generate(PROMPT, [2**63 - 1, 6, 7], sampling)]
    assert again[:2] == [first[2], first[1]] and len({tuple(ids) for ids in first + again}) == 4


def test_after_a_sync_a_cached_prompt_scores_as_on_a_fresh_engine(bench):
    before = bench.generate(PROMPT, range(4), Sampling(6, 1.0))
    bench.do("sleep"), bench.do("wake")
    bench.generate(PROMPT, range(4), Sampling(6, 1.0))
    bench.sync()
    after = bench.generate(PROMPT, range(4), Sampling(6, 1.0))
    assert bench.error(PROMPT, after, 1.0) < 1e-3 and bench.error(PROMPT, before, 1.0) > 0.1
    assert {completion.policy_version for completion in after} == {bench.version}


def test_a_sync_in_mid_response_keeps_each_tokens_own_numbers(bench):
    running = bench.submit(PROMPT[:40], range(24), Sampling(12, 0.7))
    queued = bench.submit(PROMPT[:45], [0], Sampling(4, 0.7))  # it must not read their prompt's blocks
    recomputed = bench.do("meter").recomputed_tokens
    for _ in range(1 + bench.runs_ahead):
        assert bench.do("step") == []
    bench.sync()
    probe = bench.do("score", PROMPT[:20], PROMPT[20:30])
    assert_allclose(probe, plain_scores(bench.model, PROMPT[:20], PROMPT[20:30])[0].detach(), atol=1e-3)
    finished = bench.drain()
    assert finished[queued][0].policy_version == bench.version
    assert bench.error(PROMPT[:45], finished[queued], 0.7) < 1e-3
    bench.assert_straddle(PROMPT[:40], finished[running], 0.7)
    assert bench.do("meter").recomputed_tokens == recomputed


def test_an_aborted_request_never_finishes(bench):
    dropped, kept = (bench.submit(PROMPT[:9], range(3), Sampling(6, 1.0)) for _ in range(2))
    bench.do("step")
    bench.do("abort", [dropped])
    finished = bench.drain()
    assert list(finished) == [kept] and bench.error(PROMPT[:9], finished[kept], 1.0) < 1e-3


def test_a_request_that_would_be_cut_short_is_refused(bench):
    with pytest.raises(ValueError, match="needs 201 tokens"):
        bench.submit(PROMPT, [0], Sampling(51, 1.0))


def test_a_sync_that_misses_a_weight_is_refused(bench):
    weights = [
        (name, p.detach()) for name, p in bench.model.named_parameters() if name != "model.norm.weight"
    ]
    with pytest.raises(RunError, match=r"model\.norm\.weight"):
        bench.do("load", weights, bench.version)


def _connect_under_batch_invariance(_):
    """NCCL's settings as vLLM leaves them, and as the sync's group then meets them."""
    from vllm.model_executor.determinism.batch_invariant import override_envs_for_invariance
    from vllm.utils import nccl

    from pepo_workers.engines.vllm import worker as vllm_worker

    def settings():
        return {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}

    worker = SimpleNamespace(rank=0, device=None)
    with (
        patch.dict(os.environ),
        patch.multiple(nccl, _unpinned_env=None, _nccl_has_no_cache=lambda: True),
        patch.object(vllm_worker, "Channel", lambda *_: SimpleNamespace(settings=settings(), fault=None)),
    ):
        learners = settings()
        override_envs_for_invariance()
        vllm_worker.WorkerExtension.pepo_connect(worker, None, 1, None)
        return learners, settings(), worker._pepo_channel.settings


@pytest.mark.vllm
def test_the_syncs_group_gets_none_of_the_nccl_settings_that_vllm_pins(worker):
    learners, pinned, used = worker.call(_connect_under_batch_invariance).result()
    assert pinned["NCCL_MAX_NCHANNELS"] == "1"
    local = {"NCCL_NO_CACHE", "NCCL_LAUNCH_MODE"}  # the ends of a group need not agree on these
    assert {name: value for name, value in used.items() if name not in local} == learners


def _gpu_settings(_, spec):
    import triton
    from vllm import envs

    from pepo_workers.engines.vllm.engine import engine_args

    arguments = engine_args(spec)
    return (
        arguments.max_num_batched_tokens,
        arguments.kv_cache_dtype,
        envs.VLLM_USE_FLASHINFER_SAMPLER,
        triton.knobs.language.fp32_default,
    )


@pytest.mark.vllm
def test_vllm_and_triton_know_the_settings_for_a_gpu(worker, workshop):
    spec = EngineSpec("vllm", str(workshop / "model"), "fp32", "cuda", (), 200, 1.0, 4096, 2, 0.6, 0, True)
    assert worker.call(_gpu_settings, spec).result() == (None, "auto", False, "ieee")  # None: by the card
    wide = replace(spec, max_sequences=9000, vllm_args={"kv_cache_dtype": "fp8"})
    assert worker.call(_gpu_settings, wide).result()[:2] == (9000, "fp8")
    with pytest.raises(UserError, match="no argument kv_cache_type; did you mean kv_cache_dtype"):
        worker.call(_gpu_settings, replace(spec, vllm_args={"kv_cache_type": "fp8"})).result()
    with pytest.raises(UserError, match=r"vLLM refused them \(.*cache_dtype Input should be .*'fp8'"):
        worker.call(
            _start, replace(spec, device=DEVICE, tensor_parallel=1, vllm_args={"kv_cache_dtype": "fp9"})
        ).result()


@contextmanager
def own_bench(worker, folder, kind="vllm", architecture="qwen3", **settings):
    """On a CPU it has the module's worker, which keeps the `bench` fixture's engine for later."""
    folder.mkdir()
    if DEVICE == "cuda":
        worker = ProcessWorker("engine", 0, folder)
    worker.call(_put_aside).result()
    bench = Bench(worker, kind, architecture, True, folder, **settings)
    try:
        yield bench
    finally:
        worker.end() if DEVICE == "cuda" else worker.call(_take_back).result()


def _head_dtype(_, spec):
    from pepo_workers.engines.vllm.engine import engine_args

    return engine_args(spec).create_model_config().head_dtype


@pytest.mark.vllm
def test_vllm_keeps_a_gpus_logits_in_fp32(worker, workshop):
    spec = EngineSpec("vllm", str(workshop / "model"), "bf16", "cuda", (), 200, 1.0, 8, 1, 0.6, 0, False)
    assert worker.call(_head_dtype, spec).result() == torch.float32


@pytest.mark.parametrize("architecture", ["qwen3", "mistral"])  # whose window is shorter than the prompt
def test_the_transformers_engine_keeps_a_turns_cache_until_a_sync(worker, tmp_path, architecture):
    stops = tuple(range(0, 256, 3))
    with own_bench(
        worker, tmp_path / "turns", "transformers", architecture, several_turns=True, stop_ids=stops
    ) as bench:
        [first] = bench.generate(PROMPT[:40], [1], Sampling(30, 1.0))
        prompt = np.concatenate([PROMPT[:40], first.response_ids, PROMPT[50:60]])
        for again in (0, seen := len(prompt) - 11):
            bench.do("submit", [Request(key := next(_keys), prompt, (2,), Sampling(9, 1.0), 0, seen)])
            assert bench.error(prompt, bench.drain()[key], 1.0) < 1e-3
            assert bench.do("meter").recomputed_tokens == again
            bench.sync()


def test_the_transformers_engine_keeps_its_logits_in_fp32(workshop):
    from pepo_workers.engines.transformers.engine import TransformersEngine

    spec = EngineSpec(
        "transformers", str(workshop / "model"), "bf16", "cpu", (), 20, 1.0, 1, 1, 0.6, 0.01, False
    )
    engine, hidden = TransformersEngine(spec), torch.randn(3, 128, generator=torch.manual_seed(0)).bfloat16()
    exact = hidden.double() @ engine.model.lm_head.weight.double().T
    torch.testing.assert_close(engine._logits(hidden).double(), exact, atol=1e-5, rtol=0)


@pytest.mark.vllm
def test_responses_that_a_small_cache_preempts_stay_exact_and_are_counted(worker, tmp_path):
    blocks = {"block_size": 32, "num_gpu_blocks_override": 24}
    with own_bench(worker, tmp_path / "small", stop_ids=(), vllm_args=blocks) as bench:
        keys = [bench.submit(PROMPT[shift:][:40], range(4), Sampling(100, 1.0)) for shift in range(4)]
        finished, meter = bench.drain(), bench.do("meter")
        assert all(bench.error(PROMPT[n:][:40], finished[key], 1.0) < 1e-3 for n, key in enumerate(keys))
        assert (meter.tokens, meter.response_passes) == (1600, 1600)
        assert meter.recomputed_tokens > 100 and 0.6 < meter.kv_peak <= 1


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert one.response_ids.tolist() == other.response_ids.tolist()
        assert one.finish_reason == other.finish_reason
        assert_allclose([one.logprobs, one.entropies], [other.logprobs, other.entropies], atol=1e-4)


@pytest.mark.vllm
@pytest.mark.long
def test_a_seed_gives_the_same_with_drafts_as_without(worker, tmp_path):
    samplers = [Sampling(40, 0.6, 0.6), Sampling(37, 0.0), Sampling(40, 1.0), Sampling(40, 0.3, top_k=3)]

    def generate(name, **settings):
        # Few at a time, so that later siblings can draw on earlier ones; those of one seed on all of theirs.
        with own_bench(worker, tmp_path / name, max_sequences=5, **settings) as bench:
            keys = [bench.submit(PROMPT[:30], [1, 2, 3, 4, 5, 1, 6, 2, 7], s) for s in samplers]
            finished = bench.drain()
            for key, sampling in zip(keys, samplers, strict=True):
                assert bench.error(PROMPT[:30], finished[key], sampling.temperature) < 1e-3
                bench.assert_masks(PROMPT[:30], finished[key], sampling)
            meter, key = bench.do("meter"), bench.submit(PROMPT[:30], 9 * [1], samplers[1])
            bench.do("step"), bench.do("step"), bench.sync()
            assert bench.error(PROMPT[:30], bench.drain()[key][5:], 0.0) < 1e-3
        return [completion for key in keys for completion in finished[key]], meter

    (plain, _), (drafted, meter) = generate("plain"), generate("drafted", draft_tokens=3)
    assert_same(drafted, plain)
    assert meter.tokens == sum(len(c.response_ids) for c in plain) > 1.2 * meter.response_passes
    if DEVICE == "cpu":  # where both engines have one sampler
        assert_same(generate("embedded", kind="transformers")[0], plain)


@pytest.mark.parametrize(
    "kind", ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.long])]
)
def test_a_response_ends_with_the_token_that_completes_a_stop_string(worker, tmp_path, request, kind):
    drafts = 3 * (kind == "vllm")
    if drafts:  # once a process has drafted, vLLM's CPU build can start no other engine there
        request.addfinalizer((worker := ProcessWorker("engine", 0, tmp_path)).end)

    def generate(name, **more):
        with own_bench(worker, tmp_path / name, kind=kind, max_sequences=2, **more) as bench:
            completions = bench.generate(PROMPT[:30], [1, 2, 1, 3, 2, 4], Sampling(30, 1.0))
            assert bench.error(PROMPT[:30], completions, 1.0) < 1e-3
            return [(c.response_ids.tolist(), c.finish_reason) for c in completions]

    whole, decode = generate("whole"), tiny_tokenizer().decode
    pairs = (decode(ids[at : at + 2]) for ids, _ in whole[:2] for at in range(4, len(ids) - 2))
    stops = tuple(text for text in pairs if len(text) == 2 and text.isascii())
    expected = []
    for ids, reason in whole:
        ends = [end for end in range(1, len(ids) + 1) if any(stop in decode(ids[:end]) for stop in stops)]
        expected.append((ids[: ends[0]], "stop") if ends else (ids, reason))
    assert generate("stopped", stop_strings=stops, draft_tokens=drafts) == expected != whole


@pytest.mark.vllm
@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU every other test here runs the second model runner")
@pytest.mark.long
def test_vllms_second_model_runner(tmp_path):
    worker = ProcessWorker("engine", 0, tmp_path, TRITON_INTERPRET="1")
    try:
        worker.call(_pretend_triton_has_a_cpu_backend).result()
        bench = Bench(worker, "vllm", "qwen3", True, tmp_path)
        assert bench.do("model_runner") == "V2"
        sampling, prompt = Sampling(2, 0.6, 0.6), PROMPT[:40]
        keys = {bench.submit(prompt, [1], replace(sampling, temperature=t)): t for t in (0.6, 0.0, 1.3)}
        for key, completions in bench.drain().items():
            assert bench.error(prompt, completions, keys.pop(key)) < 1e-3
        assert not keys
        bench.sync()
        [after] = bench.generate(prompt, [1], Sampling(2, 1.0))
        assert bench.error(prompt, [after], 1.0) < 1e-3 and after.policy_version == 1
        assert_allclose(bench.do("score", prompt, after.response_ids), after.logprobs, atol=1e-3)

        # One at a time. The first has only wrong drafts, the second its sibling's tokens, the third a mix.
        def generate(name, **settings):
            with own_bench(worker, tmp_path / name, max_sequences=1, **settings) as own:
                assert own.do("model_runner") == "V2"
                return own.generate(prompt[:8], [1, 1, 2], Sampling(5, 0.6, 0.6)), own.do("meter")

        (plain, _), (drafted, meter) = generate("plain"), generate("drafted", draft_tokens=2)
        assert_same(drafted, plain)
        assert meter.response_passes <= meter.tokens - 2
    finally:
        worker.end()
