"""The work that every whole-step measure does, and running `pepo train` on it."""

import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from pepo_rl.runs.folder import RunFolder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, NEW_TOKENS, TEMPERATURE, RATE = 8, 8, 64, 0.6, 1e-9


def settings(data: str, steps: int) -> list[str]:
    return [
        f"model.path={MODEL}",
        f"data.train={data}",
        "data.eval=null",
        "data.instruction=''",
        "reward.score_truncated=true",  # the last number counts, as it does for the peer
        f"rollout.prompts_per_step={PROMPTS}",
        f"rollout.group_size={GROUP}",
        f"rollout.max_new_tokens={NEW_TOKENS}",
        f"rollout.temperature={TEMPERATURE}",
        "rollout.top_p=1",
        f"learner.lr={RATE}",
        "learner.updates_per_step=1",
        f"run.steps={steps}",
    ]


def whole_step(engine: str, data: str, steps: int, scratch: Path) -> dict[str, Any]:
    """Means over every step but the first, which warms up."""
    folder = RunFolder(scratch / engine)
    words = [*settings(data, steps), f"rollout.engine={engine}", f"run.dir={folder.path}"]
    subprocess.run([sys.executable, "-m", "pepo_launch", "train", *words], check=True, stdout=sys.stderr)
    lines = folder.metrics()[1:]
    names = [
        name for name in lines[0] if name.endswith(("_seconds", "_tokens", "_flops")) or name == "reward"
    ]
    means = {name: fmean(line[name] for line in lines) for name in names}
    return means | {
        "each_step_seconds": [line["step_seconds"] for line in lines],
        "each_sync_seconds": [line["sync_seconds"] for line in lines],
        "each_driver_share": [line["driver_cpu_seconds"] / line["step_seconds"] for line in lines],
        "tokens_per_second": means["response_tokens"] / means["step_seconds"],
        "driver_share": means["driver_cpu_seconds"] / means["step_seconds"],
    }
