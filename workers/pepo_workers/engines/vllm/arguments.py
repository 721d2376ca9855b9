"""The arguments that vLLM starts with, and those that `rollout.vllm_args` may not touch."""

from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

from pepo_rl.errors import UserError
from pepo_workers.specs import EngineSpec

CPU_BLOCK = 32  # tokens. The smallest there is: a group shares only whole blocks of its prompt

_OUR_KEYS = {
    "model model_weights hf_config_path revision tokenizer": "model.path",
    "dtype": "model.dtype",
    "seed": "seed",
    "max_model_len": "rollout.max_new_tokens",
    "max_num_seqs max_num_active_seqs": "rollout.max_sequences",
    "gpu_memory_utilization": "rollout.gpu_memory",
    "tensor_parallel_size": "rollout.tensor_parallel",
    "data_parallel_* pipeline_parallel_size": "rollout.workers",
    "speculative_config spec_*": "rollout.draft_tokens",
    "enable_lora": "learner.lora_rank",
    "generation_config override_generation_config": "rollout.temperature and rollout.top_p",
}
_BREAKS = {
    "the entropies, which a hook in the sampler takes": """logits_processors logprobs_mode max_logprobs
        worker_cls worker_extension_cls enable_batch_sharded_sampling return_sampling_mask enable_trace_replay
        watermark_config diffusion_config runner convert""",
    "the weight sync, which needs the learners' model in the engine's own memory": """quantization*
        load_format hf_overrides model_class_overrides disable_sliding_window *offload_* kv_offloading_*
        kv_transfer_config weight_transfer_config enable_sleep_mode *_context_parallel_size
        distributed_executor_backend device_ids nnodes language_model_only""",
    "the order in which responses start": "scheduling_policy scheduler_cls max_num_queued_*",
}


def check_vllm_args(arguments: Mapping[str, Any]) -> None:
    for name in arguments:
        for patterns, key in _OUR_KEYS.items():
            if any(fnmatch(name, pattern) for pattern in patterns.split()):
                raise UserError(f"rollout.vllm_args.{name} cannot be set; use {key}")
        for part, patterns in _BREAKS.items():
            if any(fnmatch(name, pattern) for pattern in patterns.split()):
                raise UserError(f"rollout.vllm_args.{name} cannot be set, as it would break {part}")


def engine_arguments(spec: EngineSpec, second_runner: bool) -> dict[str, Any]:
    from pepo_workers.engines.vllm.drafts import draft_schedule  # loads torch, which the check has no need of

    arguments: dict[str, Any] = {
        "model": spec.path,
        "dtype": {"bf16": "bfloat16", "fp32": "float32"}[spec.dtype],
        "skip_tokenizer_init": True,
        "language_model_only": True,  # a vision tower is not loaded
        "generation_config": "vllm",  # none of the model's sampling defaults
        "max_model_len": spec.max_length + 1,  # `score` makes it sample one token more
        "max_num_seqs": spec.max_sequences,
        "enable_prefix_caching": True,
        "scheduling_policy": "priority",  # a probe goes first; the rest keep their order
        "tensor_parallel_size": spec.tensor_parallel,
        "distributed_executor_backend": "mp" if spec.tensor_parallel > 1 else "uni",
        "worker_extension_cls": "pepo_workers.engines.vllm.worker.WorkerExtension",
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if spec.device == "cuda":
        arguments |= {"gpu_memory_utilization": spec.gpu_memory, "enable_sleep_mode": spec.sleeps}
        arguments["hf_overrides"] = {"head_dtype": "float32"}  # a CPU would convert the head in every pass
        if spec.max_sequences > 8192:  # vLLM chooses that many or more by the card, and refuses too few
            arguments["max_num_batched_tokens"] = spec.max_sequences
    else:
        arguments |= {
            "enforce_eager": True,
            # After a partial prefill vLLM rewinds a seeded request's generator, which a CPU's cannot do.
            "enable_chunked_prefill": False,
            "max_num_batched_tokens": max(spec.max_length + 1, spec.max_sequences, 2048),
            "kv_cache_memory_bytes": int(spec.cpu_cache_gib * 2**30),
            "block_size": CPU_BLOCK,
            "enable_prefix_caching": not spec.recurrent,  # for those it needs chunked prefill
        }
    if spec.draft_tokens:  # the method sets up the bookkeeping, and our drafter then takes its place
        arguments["speculative_config"] = {
            "method": "ngram_gpu" if second_runner else "ngram",  # ngram turns asynchronous scheduling off
            "num_speculative_tokens": spec.draft_tokens,
            "num_speculative_tokens_per_batch_size": draft_schedule(spec.draft_tokens, spec.device),
        }
    return arguments | dict(spec.vllm_args)
