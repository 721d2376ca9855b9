"""TRL's GRPOTrainer on the same prompts, in an environment of its own."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks import work
from pepo_launch.compose import load_config
from pepo_rl.data.corpus import load_corpus
from pepo_rl.data.prompts import PromptRenderer
from pepo_rl.model_files import ModelFiles, locate_model

ENVIRONMENT = Path(".venv-trl")


def trl_step(data: str, steps: int, scratch: Path) -> dict[str, Any]:
    config, model = load_config(work.settings(data, steps)), ModelFiles(locate_model(work.MODEL))
    corpus = load_corpus(
        config.data, reward="math", renderer=PromptRenderer(model.tokenizer, None), seed=config.seed
    )
    problems = [p.problem for step in range(1, steps + 1) for p in corpus.draw(step, work.PROMPTS)]
    task = {
        "model": str(model.folder),
        "rows": [{"prompt": problem.messages, "answer": problem.answer} for problem in problems],
        "steps": steps,
        "prompts": work.PROMPTS,
        "group": work.GROUP,
        "new_tokens": work.NEW_TOKENS,
        "temperature": work.TEMPERATURE,
        "rate": work.RATE,
    }
    (scratch / "task.json").write_text(json.dumps(task))
    script = Path(__file__).with_name("peer_trl.py")
    # With -P, kernels.py here does not shadow the package of that name, which transformers looks for.
    subprocess.run([_python(), "-P", script, scratch], check=True, stdout=sys.stderr)
    return json.loads((scratch / "trl.json").read_text())


def _python() -> Path:
    """With the same build of torch as ours."""
    python, ready = ENVIRONMENT / "bin" / "python", ENVIRONMENT / ".ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        pip = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
        if subprocess.run(
            [*pip, f"torch=={torch.__version__.partition('+cu')[0]}"], stdout=sys.stderr
        ).returncode:
            index = ["--index-url", "https://download.pytorch.org/whl/cpu"]
            subprocess.run([*pip, f"torch=={torch.__version__}", *index], check=True, stdout=sys.stderr)
        uv = [Path(sys.executable).with_name("uv"), "pip", "install", "--quiet", "--python", python]
        subprocess.run([*uv, "trl==1.20.0"], check=True)
        ready.touch()
    return python
