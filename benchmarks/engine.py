"""vLLM alone: what exact entropies cost, and how long its own reload of weights takes."""

import time
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks import work
from pepo_launch.compose import load_config
from pepo_rl.model.dtypes import DTYPES
from pepo_rl.records import Request
from pepo_rl.step.sampler import training_sampling
from pepo_workers.inputs import load_inputs, settle


def engine_costs(data: str) -> dict[str, Any]:
    from transformers import AutoModelForCausalLM
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    from pepo_workers.engines.vllm_engine import VllmEngine

    inputs = load_inputs(*settle(load_config([*work.settings(data, 1), "rollout.engine=vllm"]), trains=True))
    spec, sampling = replace(inputs.engine_spec, gpu_memory=0.3), training_sampling(inputs.config)
    engines = {"with": VllmEngine(spec), "without": VllmEngine(spec)}
    prompts = inputs.corpus.draw(1, work.PROMPTS)
    plain = engines["without"].llm
    plain.collective_rpc(_remove_hook)

    # The two generate the same tokens, and take their steps in turn, so that the machine's drift cancels.
    seconds, tokens = dict.fromkeys(engines, 0.0), dict.fromkeys(engines, 0)
    for key, prompt in enumerate(prompts):
        seeds = tuple(range(key * work.GROUP, (key + 1) * work.GROUP))
        engines["with"].submit([Request(key, prompt.ids, seeds, sampling)])
        for seed in seeds:
            params = SamplingParams(
                max_tokens=work.NEW_TOKENS,
                temperature=work.TEMPERATURE,
                seed=seed,
                stop_token_ids=list(spec.stop_ids),
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            plain.add_request(str(seed), {"prompt_token_ids": prompt.ids.tolist()}, params)
    while engines["with"].busy or plain.has_unfinished_requests():
        began = time.perf_counter()
        if engines["with"].busy:
            tokens["with"] += sum(len(c.response_ids) for _, group in engines["with"].step() for c in group)
        middle = time.perf_counter()
        if plain.has_unfinished_requests():
            tokens["without"] += sum(len(output.outputs[0].token_ids) for output in plain.step())
        seconds["with"] += middle - began
        seconds["without"] += time.perf_counter() - middle

    model = AutoModelForCausalLM.from_pretrained(spec.path, dtype=DTYPES[spec.dtype]).to(spec.device)
    reloads = []
    for _ in range(4):
        began = time.perf_counter()
        plain.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(model.state_dict().items())})
        reloads.append(time.perf_counter() - began)
    return {
        "seconds": seconds,
        "tokens": tokens,
        "entropy_cost": seconds["with"] / seconds["without"] - 1,
        "bare_reload_seconds": median(reloads[1:]),
    }


def _remove_hook(worker: Any) -> None:
    sampler = worker.model_runner.sampler = worker.model_runner.sampler.inner
    vars(sampler).pop("get_logprobs_dims", None)
