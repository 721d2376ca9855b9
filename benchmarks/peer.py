"""TRL's GRPOTrainer on the same prompts, with the same torch, transformers and vLLM."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.work import Work
from pepo_launch.settings.compose import load_config
from pepo_rl.config.schema import Config
from pepo_rl.data.corpus import load_corpus
from pepo_rl.data.prompts import PromptRenderer
from pepo_rl.model.files import ModelFiles, locate_model

MODES = ("generate", "static", "continuous", "vllm")  # how it generates
_PACKAGE = Path(__file__).parents[1] / ".venv-trl"  # holds TRL alone


def trl_step(work: Work, modes: list[str], steps: int, scratch: Path) -> dict[str, Any]:
    """Means over every step but the first."""
    results = {}
    for mode in modes:
        try:
            result = run_trl(load_config(work.settings(steps)), mode, scratch)
        except subprocess.CalledProcessError as error:
            results[mode] = {"failed_with_status": error.returncode}
            continue
        tokens, seconds = zip(*result.pop("steps")[1:], strict=True)
        results[mode] = result | {
            "step_seconds": fmean(seconds),
            "each_step_seconds": seconds,
            "response_tokens": fmean(tokens),
            "tokens_per_second": sum(tokens) / sum(seconds),
        }
    return results


def run_trl(config: Config, mode: str, folder: Path, save_every: int = 0) -> Any:
    """With our settings and our prompts, in their order. Returns each step's tokens and seconds."""
    model, count = ModelFiles(locate_model(config.model.path)), config.rollout.prompts_per_step
    renderer = PromptRenderer(model.tokenizer, None)
    corpus = load_corpus(config.data, reward=config.reward.spec, renderer=renderer, seed=config.seed)
    problems = [p.problem for step in range(1, config.run.steps + 1) for p in corpus.draw(step, count)]
    task = asdict(config) | {
        "model": str(model.folder),
        "rows": [{"prompt": own.messages, "problem": json.dumps(vars(own))} for own in problems],
        "longest_prompt": corpus.longest_train_prompt,
        "save_every": save_every,
    }
    (folder / "task.json").write_text(json.dumps(task))
    if not (_PACKAGE / "trl").exists():
        install = [Path(sys.executable).with_name("uv"), "pip", "install", "--quiet", "--no-deps"]
        subprocess.run(
            [*install, "--python", sys.executable, "--target", _PACKAGE, "trl==1.20.0"], check=True
        )
    variables = {
        "PYTHONPATH": os.pathsep.join([str(_PACKAGE), str(_PACKAGE.parent)]),
        "HF_HUB_OFFLINE": "1",  # which also keeps it from sending telemetry
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    command = [sys.executable, "-m", "benchmarks.peer_trl", str(folder), mode]
    subprocess.run(command, env=os.environ | variables, stdout=sys.stderr, check=True)
    return json.loads((folder / "trl.json").read_text())
