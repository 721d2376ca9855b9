"""The work that every whole-step measure does, and running `pepo train` on it."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from pepo_rl.config.data import DataConfig
from pepo_rl.data.corpus import load_corpus
from pepo_rl.data.prompts import PromptRenderer
from pepo_rl.model.files import ModelFiles, locate_model
from pepo_rl.runs.folder import RunFolder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP, TEMPERATURE, RATE = 8, 0.6, 1e-9


@dataclass(frozen=True)
class Work:
    data: str
    prompts: int
    new_tokens: int
    top_p: float
    reward: str  # last_number or parity

    def settings(self, steps: int) -> list[str]:
        rewards = {
            "last_number": ["reward.score_truncated=true"],
            "parity": ["reward=custom", f"reward.function={Path(__file__).with_name('rewards.py')}:parity"],
        }
        return [
            "recipe=quickstart",
            f"model.path={MODEL}",
            f"data.train={self.data}",
            "data.eval=null",
            "data.instruction=''",
            *rewards[self.reward],
            f"rollout.prompts_per_step={self.prompts}",
            f"rollout.group_size={GROUP}",
            f"rollout.max_new_tokens={self.new_tokens}",
            f"rollout.temperature={TEMPERATURE}",
            f"rollout.top_p={self.top_p}",
            f"learner.lr={RATE}",
            "learner.updates_per_step=1",
            f"run.steps={steps}",
        ]


def short_work(data: str) -> Work:
    """One-step problems, most of whose groups have equal rewards."""
    return Work(data, prompts=8, new_tokens=64, top_p=1.0, reward="last_number")


def long_work(data: str, scratch: Path) -> Work:
    """The first 8 questions, with the paper's sampler and a reward that splits nearly every group."""
    renderer = PromptRenderer(ModelFiles(locate_model(MODEL)).tokenizer, None)
    corpus = load_corpus(
        DataConfig(data, eval=None, instruction=""), reward="math", renderer=renderer, seed=0
    )
    questions = [corpus.train[index].problem.messages[-1]["content"] for index in range(8)]
    rows = [json.dumps({"question": f"{question} Reason step by step."}) + "\n" for question in questions]
    (path := scratch / "long.jsonl").write_text("".join(rows))
    return Work(str(path), prompts=4, new_tokens=384, top_p=0.6, reward="parity")


def whole_step(work: Work, words: list[str], steps: int, run: Path) -> dict[str, Any]:
    """Means over every step but the first, which warms up, and what `pepo plan` expects of them."""
    folder, words = RunFolder(run), [*work.settings(steps), *words, f"run.dir={run}"]
    pepo = [sys.executable, "-m", "pepo_launch"]
    subprocess.run([*pepo, "train", *words], check=True, stdout=sys.stderr)
    lines = folder.metrics()[1:]
    names = [name for name in lines[0] if name.endswith(("_seconds", "_tokens", "_flops"))]
    means = {name: fmean(line[name] for line in lines) for name in [*names, "reward", "response_length"]}
    share = means["trained_tokens"] / means["response_tokens"]
    expected = ["--mean-tokens", str(means["response_length"]), "--trained-share", str(share), "--json"]
    plan = json.loads(
        subprocess.run([*pepo, "plan", *words, *expected], check=True, capture_output=True).stdout
    )
    return means | {
        "planned_step_seconds": plan["step_seconds"],
        "planned_stage_seconds": plan["stage_seconds"],
        "each_step_seconds": [line["step_seconds"] for line in lines],
        "each_sync_seconds": [line["sync_seconds"] for line in lines],
        "each_driver_share": [line["driver_cpu_seconds"] / line["step_seconds"] for line in lines],
        "tokens_per_second": means["response_tokens"] / means["step_seconds"],
        "driver_share": means["driver_cpu_seconds"] / means["step_seconds"],
    }
