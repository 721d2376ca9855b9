"""vLLM alone: what exact entropies, top-p and drafts cost or save, and how long its own reload takes.

Two engines share a process and take their steps in turn, so that the machine's drift cancels.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.work import GROUP, Work
from pepo_launch.jobs.inputs import load_inputs, resolve_placement
from pepo_launch.settings.compose import load_config
from pepo_rl.model.dtypes import DTYPES
from pepo_rl.records import Prompt, Request, Sampling
from pepo_rl.rollout.sampler import training_sampling
from pepo_workers.engines.protocol import Engine
from pepo_workers.engines.runner import start_engine
from pepo_workers.specs import EngineSpec

DRAFT_TOKENS = 3


def engine_costs(work: Work) -> dict[str, Any]:
    """Against vLLM's own sampler, asked for no logprobs. Every response runs to the limit."""
    from transformers import AutoModelForCausalLM
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    spec, prompts, sampling = _setting(work)
    spec = replace(spec, stop_ids=())
    ours, stock = start_engine(spec), start_engine(spec).llm
    stock.collective_rpc(_remove_hook)
    ours.submit(requests := _requests(prompts, sampling))
    for request in requests:
        for seed in request.seeds:
            params = SamplingParams(
                max_tokens=sampling.max_new_tokens,
                temperature=sampling.temperature,
                seed=seed,
                ignore_eos=True,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            stock.add_request(str(seed), {"prompt_token_ids": request.prompt_ids.tolist()}, params)
    seconds = _in_turn([(lambda: ours.busy, ours.step), (stock.has_unfinished_requests, stock.step)])

    model = AutoModelForCausalLM.from_pretrained(spec.path, dtype=DTYPES[spec.dtype]).to(spec.device)
    reloads = []
    for _ in range(4):
        began = time.perf_counter()
        stock.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(model.state_dict().items())})
        reloads.append(time.perf_counter() - began)
    return {
        "seconds": seconds,
        "entropy_cost": seconds[0] / seconds[1] - 1,
        "bare_reload_seconds": median(reloads[1:]),
    }


def top_p_cost(work: Work) -> dict[str, Any]:
    """The work's top-p against none. Every response runs to 128 tokens."""
    spec, prompts, sampling = _setting(work)
    engines = [start_engine(replace(spec, stop_ids=())) for _ in range(2)]
    samplings = [replace(sampling, max_new_tokens=128, top_p=top_p) for top_p in (work.top_p, 1.0)]
    seconds, _ = _race(engines, [_requests(prompts[: work.prompts], own) for own in samplings])
    return {"seconds": seconds, "top_p_cost": seconds[0] / seconds[1] - 1}


def draft_gain(work: Work) -> dict[str, Any]:
    """Four groups of 8, one after another, and then 64 sequences at once."""
    spec, prompts, sampling = _setting(work)
    # The plain engine starts first: vLLM's CPU build cannot start once drafting has imported numba.
    engines = [start_engine(replace(spec, draft_tokens=count)) for count in (0, DRAFT_TOKENS)][::-1]
    requests, result = _requests(prompts, sampling), {}
    for name, batches in {"8": [[request] for request in requests[:4]], "64": [requests]}.items():
        meter = engines[0].meter
        meter.tokens = meter.response_passes = 0
        races = [_race(engines, [batch, batch]) for batch in batches]
        drafted, plain = (sum(seconds[side] for seconds, _ in races) for side in (0, 1))
        same = [ours == theirs for _, responses in races for ours, theirs in zip(*responses, strict=True)]
        result[f"{name}_sequences"] = {
            "seconds": [drafted, plain],
            "speed_up": plain / drafted,
            "tokens_per_pass": meter.tokens / meter.response_passes,
            "same_responses": f"{sum(same)} of {len(same)}",
        }
    return result


def _setting(work: Work) -> tuple[EngineSpec, list[Prompt], Sampling]:
    inputs = load_inputs(
        *resolve_placement(load_config([*work.settings(1), "rollout.engine=vllm"]), trains=True)
    )
    return (
        replace(inputs.engine_spec, gpu_memory=0.3),
        inputs.corpus.draw(1, 8),
        training_sampling(inputs.config),
    )


def _requests(prompts: Sequence[Prompt], sampling: Sampling) -> list[Request]:
    return [
        Request(key, prompt.ids, tuple(range(key * GROUP, (key + 1) * GROUP)), sampling)
        for key, prompt in enumerate(prompts)
    ]


def _race(
    engines: Sequence[Engine], requests: Sequence[list[Request]]
) -> tuple[list[float], list[list[Any]]]:
    """Each engine's seconds, and its responses in order."""
    finished: list[dict[int, Any]] = [{} for _ in engines]
    for engine, own in zip(engines, requests, strict=True):
        engine.submit(own)
    pairs = zip(engines, finished, strict=True)
    seconds = _in_turn([(lambda e=e: e.busy, lambda e=e, own=own: own.update(e.step())) for e, own in pairs])
    return seconds, [[c.response_ids.tolist() for key in sorted(own) for c in own[key]] for own in finished]


def _in_turn(sides: Sequence[tuple[Callable[[], bool], Callable[[], object]]]) -> list[float]:
    """Steps whichever busy side has had the least time."""
    seconds = [0.0] * len(sides)
    while busy := [side for side, (is_busy, _) in enumerate(sides) if is_busy()]:
        side, began = min(busy, key=seconds.__getitem__), time.perf_counter()
        sides[side][1]()
        seconds[side] += time.perf_counter() - began
    return seconds


def _remove_hook(worker: Any) -> None:
    sampler = worker.model_runner.sampler = worker.model_runner.sampler.inner
    vars(sampler).pop("get_logprobs_dims", None)
