"""Runs in TRL's environment: reads task.json in the given folder, and writes trl.json there."""

import json
import re
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback

folder = Path(sys.argv[1])
task = json.loads((folder / "task.json").read_text())
seconds: list[float] = []
tokens: list[int] = []
rewards: list[float] = []


def last_number(
    completions: list[Any], completion_ids: list[Any], answer: list[str], **_: Any
) -> list[float]:
    found = [re.findall(r"-?\d+(?:\.\d+)?", turns[0]["content"].replace(",", "")) for turns in completions]
    scores = [
        float(bool(numbers) and float(numbers[-1]) == float(a))
        for numbers, a in zip(found, answer, strict=True)
    ]
    tokens.append(sum(map(len, completion_ids)))
    rewards.append(fmean(scores))
    return scores


class Timer(TrainerCallback):
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        seconds.append(time.perf_counter() - self.began)


gpu = torch.cuda.is_available()
micro_batch = task["prompts"] * task["group"] if gpu else task["group"]  # a group has the least padding
arguments = trl.GRPOConfig(
    output_dir=str(folder / "trl"),
    max_steps=task["steps"],
    num_generations=task["group"],
    per_device_train_batch_size=micro_batch,
    gradient_accumulation_steps=task["prompts"] * task["group"] // micro_batch,
    max_completion_length=task["new_tokens"],
    temperature=task["temperature"],
    learning_rate=task["rate"],
    shuffle_dataset=False,
    beta=0.0,  # no reference model
    gradient_checkpointing=False,  # on by default, and slower
    optim="adamw_torch_fused",
    bf16=gpu,
    use_cpu=not gpu,
    model_init_kwargs={"dtype": "float32"},
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
dataset = Dataset.from_list(task["rows"])
trl.GRPOTrainer(task["model"], last_number, arguments, dataset, callbacks=[Timer()]).train()
result = {
    "version": trl.__version__,
    "step_seconds": fmean(seconds[1:]),
    "each_step_seconds": seconds[1:],
    "response_tokens": fmean(tokens[1:]),
    "tokens_per_second": sum(tokens[1:]) / sum(seconds[1:]),
    "reward": fmean(rewards[1:]),
}
(folder / "trl.json").write_text(json.dumps(result))
