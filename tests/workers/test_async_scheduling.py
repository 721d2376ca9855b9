"""vLLM as a GPU runs it: the second model runner, a step ahead of the scheduler, with prompts in chunks."""

import string

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pepo_rl.records import Sampling
from tests.devices import ALSO_ON_A_GPU, DEVICE
from tests.processes import ProcessWorker
from tests.tiny import BOS, END, EOS, plain_scores, tiny_tokenizer
from tests.workers import test_engines as engines
from tests.workers.test_engines import PROMPT, assert_same, loopback, own_bench  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.vllm, *ALSO_ON_A_GPU]
STOPS = tuple(string.ascii_lowercase)
CHUNKS = {"enable_chunked_prefill": True, "max_num_batched_tokens": 32}
SMALL_CACHE = {"block_size": 32, "num_gpu_blocks_override": 5}  # of which one is never used
_first_engines = {}


def _schedule_as_on_a_gpu(_):
    engines._pretend_triton_has_a_cpu_backend(_)
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def keeping_async_scheduling(config):
        chosen = config.scheduler_config.async_scheduling
        update(config)
        config.scheduler_config.async_scheduling = chosen

    CpuPlatform.check_and_update_config = staticmethod(keeping_async_scheduling)


def _batches_in_flight(_):
    return len(engines._engine.llm.engine_core.engine_core.batch_queue)


def _run_at_once(_, responses):
    engines._engine.llm.engine_core.engine_core.scheduler.max_num_active_reqs = responses


@pytest.fixture(scope="module")
def worker(request, tmp_path_factory):
    if DEVICE == "cuda":  # where `own_bench` starts a process for each engine
        return None
    worker = ProcessWorker("engine", 0, tmp_path_factory.mktemp("logs"), TRITON_INTERPRET="1")
    request.addfinalizer(worker.end)
    worker.call(_schedule_as_on_a_gpu).result()
    return worker


# In this order, as vLLM's CPU build can start no other engine in a process that has drafted.
@pytest.fixture(scope="module", params=[0, 2], ids=["plain", "drafts"])
def bench(request, worker, tmp_path_factory):
    settings = {"max_length": 80, "max_sequences": 4, "stop_strings": STOPS, "draft_tokens": request.param}
    folder = tmp_path_factory.mktemp("ahead") / "bench"
    with own_bench(worker, folder, vllm_args=CHUNKS | SMALL_CACHE, **settings) as bench:
        bench.drafts = request.param
        assert bench.do("model_runner") == "V2"
        yield bench


def step_until_generated(bench, tokens):
    before = bench.do("meter").tokens
    while bench.do("meter").tokens < before + tokens:
        assert bench.do("step") == []
    assert bench.worker.call(_batches_in_flight).result()


def test_chunked_prompts_are_exact_and_stop_strings_end_them_beside_an_abort(bench):
    work = [(PROMPT[:45], [1, 2, 5], Sampling(6, 0.6, 0.6)), (PROMPT[50:59], [3, 4, 6, 7], Sampling(6, 1.3))]
    dropped = bench.submit(PROMPT[:9], [0], Sampling(6, 0.0))
    keys = [bench.submit(*request) for request in work]
    step_until_generated(bench, 1)
    bench.do("abort", [dropped])
    finished, decode = bench.drain(), tiny_tokenizer().decode
    assert sorted(finished) == keys
    for key, (prompt, _, sampling) in zip(keys, work, strict=True):
        assert bench.error(prompt, finished[key], sampling.temperature) < 1e-4
        bench.assert_masks(prompt, finished[key], sampling)
    completions = [completion for key in keys for completion in finished[key]]
    for completion in completions:
        *earlier, last = (t in (EOS, END) or decode([t]) in STOPS for t in completion.response_ids)
        assert not any(earlier) and (completion.finish_reason == "stop") == last
        assert last or len(completion.response_ids) == 6
    assert any(decode(completion.response_ids[-1:]) in STOPS for completion in completions)


def test_a_seed_repeats_across_sleep_and_with_its_siblings_tokens_as_drafts(bench):
    request = PROMPT[:8], [1], Sampling(6, 0.6, 0.6)
    first = bench.generate(*request)
    assert_same(first, _first_engines.setdefault("responses", first))  # drafts change nothing
    bench.do("sleep"), bench.do("wake")
    before = bench.do("meter")
    bench.worker.call(_run_at_once, 1).result()
    assert_same(again := bench.generate(request[0], [1, 1], request[2]), 2 * first)
    bench.assert_masks(request[0], again, request[2])
    bench.worker.call(_run_at_once, 4).result()
    after = bench.do("meter")
    saved = (after.tokens - before.tokens) - (after.response_passes - before.response_passes)
    assert (saved > 0) == bool(bench.drafts) and bench.error(request[0], first, 0.6) < 1e-4


def unstopped_prompts(model, length, tokens):
    """Two, whose greedy responses meet no stop string."""
    ids, decode = torch.tensor(np.stack([PROMPT[at:][:length] for at in range(16)])), tiny_tokenizer().decode
    for _ in range(tokens):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(2)], 1)
    plain = [row for row in ids.numpy() if all(t < BOS and decode([t]) not in STOPS for t in row[length:])]
    return [row[:length].astype(np.int32) for row in plain[:2]]


def test_a_preempted_response_is_exact(bench):
    before, prompts = bench.do("meter").recomputed_tokens, unstopped_prompts(bench.model, 56, 14)
    keys = [bench.submit(prompt, [1], Sampling(14, 0.0)) for prompt in prompts]
    finished = bench.drain()
    assert all(
        bench.error(prompt, finished[key], 0.0) < 1e-4 for prompt, key in zip(prompts, keys, strict=True)
    )
    assert bench.do("meter").recomputed_tokens > before


def test_a_sync_with_a_batch_in_flight_keeps_each_tokens_own_numbers(bench):
    prompt = PROMPT[:35]
    key = bench.submit(prompt, [1, 5], Sampling(6, 0.7))
    step_until_generated(bench, 2)
    bench.sync()
    probe = bench.do("score", PROMPT[:30], PROMPT[30:40])
    assert_allclose(probe, plain_scores(bench.model, PROMPT[:30], PROMPT[30:40])[0].detach(), atol=1e-4)
    bench.assert_straddle(prompt, bench.drain()[key], 0.7)
