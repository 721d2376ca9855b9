"""TRL's GRPOTrainer on the same prompts, with the same torch, transformers and vLLM."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.work import GROUP, MODEL, RATE, TEMPERATURE, Work
from pepo_launch.settings.compose import load_config
from pepo_rl.data.corpus import load_corpus
from pepo_rl.data.prompts import PromptRenderer
from pepo_rl.model.files import ModelFiles, locate_model

MODES = ("generate", "static", "continuous", "vllm")  # how it generates
_PACKAGE = Path(".venv-trl")  # holds TRL alone


def trl_step(work: Work, modes: list[str], steps: int, scratch: Path) -> dict[str, Any]:
    config, model = load_config(work.settings(steps)), ModelFiles(locate_model(MODEL))
    corpus = load_corpus(
        config.data,
        reward=config.reward.spec,
        renderer=PromptRenderer(model.tokenizer, None),
        seed=config.seed,
    )
    problems = [p.problem for step in range(1, steps + 1) for p in corpus.draw(step, work.prompts)]
    task = asdict(work) | {
        "model": str(model.folder),
        "rows": [{"prompt": problem.messages, "answer": problem.answer} for problem in problems],
        "steps": steps,
        "group": GROUP,
        "temperature": TEMPERATURE,
        "rate": RATE,
    }
    (scratch / "task.json").write_text(json.dumps(task))
    if not (_PACKAGE / "trl").exists():
        install = [Path(sys.executable).with_name("uv"), "pip", "install", "--quiet", "--no-deps"]
        subprocess.run(
            [*install, "--python", sys.executable, "--target", _PACKAGE, "trl==1.20.0"], check=True
        )
    return {mode: _run(mode, scratch) for mode in modes}


def _run(mode: str, scratch: Path) -> dict[str, Any]:
    variables = {
        "PYTHONPATH": str(_PACKAGE.resolve()),
        "HF_HUB_OFFLINE": "1",  # which also keeps it from sending telemetry
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    command = [sys.executable, "-m", "benchmarks.peer_trl", str(scratch), mode]
    if status := subprocess.run(command, env=os.environ | variables, stdout=sys.stderr).returncode:
        return {"failed_with_status": status}
    return json.loads((scratch / "trl.json").read_text())
