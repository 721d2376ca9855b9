"""The tuned rollout engine."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pepo_rl.errors import RunError
from pepo_rl.model.dtypes import DTYPES
from pepo_rl.records import Completion, Floats, Ids, Request
from pepo_workers.engines.protocol import Finished, check_fits
from pepo_workers.specs import EngineSpec, Link
from pepo_workers.sync.buckets import Weight

# The engine's core runs in this process, so it takes a step only when asked. That is what lets a sync or a
# probe fall between two tokens with no pause protocol, and a dead core cannot leave a call hanging.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # or it looks up a route to a public address
os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # or every engine binds to the same cores
os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # it is set up at the start, but takes no seeds
os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")  # or fp32 attention on a GPU rounds to 10 bits

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.sampling_params import RequestOutputKind

from pepo_workers.engines.vllm_worker import WorkerExtension, read_columns

_PROBE = "probe"


class VllmEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self.llm = LLMEngine.from_engine_args(EngineArgs(**_arguments(spec)))
        [self.model_runner, *_] = self.llm.collective_rpc("pepo_install", args=(spec.entropy_temperature,))
        self._open: dict[int, list[Completion | None]] = {}
        self._held: list[Any] = []  # outputs that arrived while `score` was stepping

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def submit(self, requests: Sequence[Request]) -> None:
        if self._spec.deterministic and not self._open:  # what is cached changes the rounding
            self.llm.reset_prefix_cache()
        for request in requests:
            check_fits(request, self._spec)
            self._open[request.key] = [None] * len(request.seeds)
            sampling = request.sampling
            # One request per sample: vLLM would seed the children of one request with consecutive numbers.
            for sample, seed in enumerate(request.seeds):
                params = self._params(
                    max_tokens=sampling.max_new_tokens,
                    temperature=sampling.temperature,
                    top_p=sampling.top_p,
                    top_k=sampling.top_k,
                    seed=seed,
                    logprobs=1,
                )
                prompt = {"prompt_token_ids": request.prompt_ids.tolist()}
                self.llm.add_request(f"{request.key}/{sample}", prompt, params, priority=1)

    def step(self) -> list[Finished]:
        outputs, self._held = self._held or self._advance(), []
        finished = []
        for output in outputs:
            key, sample = map(int, output.request_id.split("/"))
            self._open[key][sample] = _completion(output.outputs[0])
            if len(done := tuple(filter(None, self._open[key]))) == len(self._open[key]):
                del self._open[key]
                finished.append((key, done))
        return finished

    def abort(self, keys: Sequence[int]) -> None:
        names = {f"{key}/{sample}" for key in keys for sample in range(len(self._open.pop(key, ())))}
        self.llm.abort_request(list(names))
        self._held = [output for output in self._held if output.request_id not in names]

    def score(self, prompt_ids: Ids, response_ids: Ids) -> Floats:
        prompt = {"prompt_token_ids": [*prompt_ids.tolist(), *response_ids.tolist()]}
        self.llm.add_request(_PROBE, prompt, self._params(max_tokens=1, temperature=0, prompt_logprobs=0))
        while True:
            outputs = {output.request_id: output for output in self._advance()}
            probe = outputs.pop(_PROBE, None)
            self._held += outputs.values()
            if probe:
                return np.array(probe.prompt_logprobs.logprobs[-len(response_ids) :], dtype=np.float32)

    def connect(self, link: Link, first_rank: int) -> None:
        self.llm.collective_rpc("pepo_connect", args=(link, first_rank))

    def receive(self, version: int) -> list[list[int]]:
        return self._reload("pepo_receive", version)

    def load(self, weights: Iterable[Weight], version: int) -> None:
        self._reload("pepo_load", weights, version)

    def sleep(self) -> None:
        self.llm.sleep(level=1)

    def wake(self) -> None:
        self.llm.wake_up()

    def close(self) -> None:
        self.llm.engine_core.shutdown()

    def _advance(self) -> list[Any]:
        if not self.llm.has_unfinished_requests():  # stepping on would wait for ever
            raise RunError("vLLM lost a request")
        return self.llm.step()

    def _reload(self, method: str, *args: Any) -> Any:
        result = self.llm.collective_rpc(method, args=args)
        # Running requests keep their tokens, and recompute their cache under the new weights.
        if not self.llm.reset_prefix_cache(reset_running_requests=True):
            raise RunError("vLLM did not clear its prefix cache after a sync")
        return result

    def _params(self, **values: Any) -> SamplingParams:
        return SamplingParams(
            ignore_eos=True,  # so that these stop ids are the only ones, as in the other engine
            stop_token_ids=list(self._spec.stop_ids),
            detokenize=False,
            flat_logprobs=True,
            output_kind=RequestOutputKind.FINAL_ONLY,
            **values,
        )


def _completion(output: Any) -> Completion:
    if output.finish_reason not in ("stop", "length"):
        raise RunError(f"vLLM ended a response with {output.finish_reason!r}")
    logprobs, entropies, version = read_columns(output.logprobs, len(output.token_ids))
    return Completion(
        np.array(output.token_ids, np.int32), logprobs, entropies, output.finish_reason, version
    )


def _arguments(spec: EngineSpec) -> dict[str, Any]:
    arguments = {
        "model": spec.path,
        "dtype": DTYPES[spec.dtype],
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # none of the model's sampling defaults
        "max_model_len": spec.max_length + 1,  # `score` makes it sample one token more
        "max_num_seqs": spec.max_sequences,
        "enable_prefix_caching": True,
        "scheduling_policy": "priority",  # a probe goes first; the rest keep their order
        "tensor_parallel_size": spec.tensor_parallel,
        "distributed_executor_backend": "mp" if spec.tensor_parallel > 1 else "uni",
        "worker_extension_cls": f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if spec.device == "cuda":
        return arguments | {
            "gpu_memory_utilization": spec.gpu_memory,
            "enable_sleep_mode": spec.sleeps,
            "max_num_batched_tokens": max(spec.max_sequences, 2048),  # it refuses fewer than the sequences
        }
    return arguments | {
        "enforce_eager": True,
        # After a partial prefill vLLM rewinds a seeded request's generator, which a CPU's cannot do.
        "enable_chunked_prefill": False,
        "max_num_batched_tokens": max(spec.max_length + 1, spec.max_sequences, 2048),
        "kv_cache_memory_bytes": int(spec.cpu_cache_gib * 2**30),
        "block_size": 32,  # the smallest there is: a group shares only whole blocks of its prompt
    }
