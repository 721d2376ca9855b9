"""`python -m benchmarks.peer_trl FOLDER MODE` trains with TRL on FOLDER/task.json, and writes trl.json."""

import json
import re
import sys
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback
from trl.generation import vllm_generation

from pepo_rl.records import Problem
from pepo_rl.user_code.loading import load_function

folder, mode = Path(sys.argv[1]), sys.argv[2]
task = json.loads((folder / "task.json").read_text())
rollout, learner = task["rollout"], task["learner"]
responses = rollout["prompts_per_step"] * rollout["group_size"]
seconds: list[float] = []
tokens: list[int] = []
rewards: list[float] = []


def last_number(response: str, problem: Any) -> float:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", response.replace(",", ""))
    return float(bool(numbers) and float(numbers[-1]) == float(problem.answer))


score = load_function(spec, "reward.function") if (spec := task["reward"]["function"]) else last_number


def reward(completions: list[Any], completion_ids: list[Any], problem: list[str], **_: Any) -> list[float]:
    pairs = zip(completions, problem, strict=True)
    scores = [float(score(turns[0]["content"], Problem(**json.loads(own)))) for turns, own in pairs]
    tokens.append(sum(map(len, completion_ids)))
    rewards.append(fmean(scores))
    return scores


def reload_weights() -> None:
    """TRL's own sync fails on the prepacked layers that vLLM has on a CPU."""
    llm = trainer.vllm_generation.llm
    llm.collective_rpc(
        "reload_weights", kwargs={"weights_iterator": iter(trainer.model.state_dict().items())}
    )
    llm.reset_prefix_cache()


class Timer(TrainerCallback):
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        seconds.append(time.perf_counter() - self.began)


gpu = torch.cuda.is_available()
micro_batch = responses if gpu else rollout["group_size"]  # a group has the least padding
longest = rollout["max_new_tokens"] + task["longest_prompt"]
generation = {
    "generate": {},
    "static": {"cache_implementation": "static"},
    "continuous": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"max_memory_percent": 0.5 if gpu else 0.15},
    },
    # Its correction for vLLM's logprobs would cost it one more forward pass.
    "vllm": {
        "use_vllm": True,
        "vllm_importance_sampling_correction": False,
        "vllm_max_model_length": longest,
    },
}[mode]
arguments = trl.GRPOConfig(
    output_dir=str(folder / "trl"),
    seed=task["seed"],
    max_steps=task["run"]["steps"],
    num_generations=rollout["group_size"],
    per_device_train_batch_size=micro_batch,
    gradient_accumulation_steps=responses // micro_batch,
    max_completion_length=rollout["max_new_tokens"],
    temperature=rollout["temperature"],
    top_p=rollout["top_p"],
    learning_rate=learner["lr"],
    lr_scheduler_type="constant_with_warmup",
    warmup_steps=learner["warmup_updates"],
    epsilon_high=0.28,
    shuffle_dataset=False,
    beta=0.0,  # no reference model
    gradient_checkpointing=False,  # on by default, and slower
    optim="adamw_torch_fused",
    bf16=gpu,
    use_cpu=not gpu,
    model_init_kwargs={"dtype": "float32"},
    save_strategy="steps" if task["save_every"] else "no",
    save_steps=task["save_every"] or 1,
    save_only_model=True,
    report_to="none",
    disable_tqdm=True,
    **generation,
)
dataset = Dataset.from_list(task["rows"])
if mode == "vllm" and not gpu:  # or vLLM would make a group that listens on every interface
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    # TRL has no setting for the dtype, and vLLM would take bf16 from the model's config.
    vllm_generation.LLM = partial(vllm_generation.LLM, dtype="float32", enforce_eager=True)
trainer = trl.GRPOTrainer(task["model"], reward, arguments, dataset, callbacks=[Timer()])
if mode == "vllm" and not gpu:
    trainer.vllm_generation.sync_weights = reload_weights
trainer.train()
result = {"version": trl.__version__, "steps": [*zip(tokens, seconds, strict=True)], "reward": fmean(rewards)}
(folder / "trl.json").write_text(json.dumps(result))
