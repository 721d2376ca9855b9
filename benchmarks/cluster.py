"""`python -m benchmarks.cluster [key=value …]`: a simulated cluster trains Qwen3-1.7B on the paper's batch.

The loop, the pools, grading, credit and the packer are the real ones, and take real time.
Workers only sleep for as long as the cost model says, so a step takes as long here as it is simulated to.
"""

import argparse
import json
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file

from benchmarks import synthetic
from benchmarks.simulated_workers import SimulatedCluster
from pepo_launch.jobs.inputs import load_inputs
from pepo_launch.settings.compose import load_config
from pepo_rl.model.files import ModelFiles
from pepo_workers.planning.cost import CostModel, Workload
from pepo_workers.planning.hardware import CARDS, Hardware
from pepo_workers.planning.planner import place
from pepo_workers.specs import NODE_GPUS

_MEANS = (
    "step_seconds rollout_seconds train_seconds sync_seconds engine_idle learner_idle kv_peak response_length"
)


def simulate(
    words: list[str], gpus: int, card: str, mean_tokens: float, trained_share: float
) -> dict[str, Any]:
    """Means over every step but the first."""
    hardware = Hardware(gpus, 8 * gpus, -(-gpus // NODE_GPUS), CARDS[card])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = synthetic.describe_model("qwen3_1_7b", folder / "model")
        save_file({"unused": torch.zeros(1)}, folder / "model" / "model.safetensors")
        base = ["recipe=qwen3_1_7b", "rollout.engine=vllm", "run.steps=3", "reward.workers=2"]
        config = load_config([*base, *synthetic.made_up_run(folder, 1 - trained_share), *words])
        config, placement = place(config, hardware, model)
        cost, work = CostModel(config, model, placement, hardware), Workload(mean_tokens, trained_share, 100)
        cluster = SimulatedCluster(cost, work.lengths(config.rollout.max_new_tokens), placement.learners)
        with closing(cluster), synthetic.in_place_of_ray(cluster), patch.object(ModelFiles, "check_weights"):
            first, *lines = synthetic.train(load_inputs(config, placement))
    lines = lines[: len(lines) - config.run.max_staleness] or [first]  # in the last ones nothing runs ahead

    def total(name: str) -> float:
        return sum(line[name] for line in lines)

    return {
        "gpus": gpus,
        "placement": placement.describe(),
        **{name: fmean(line[name] for line in lines) for name in _MEANS.split()},
        "first_step_seconds": first["step_seconds"],
        "trained_share": total("trained_tokens") / total("response_tokens"),
        "recomputed_share": total("recomputed_tokens") / total("response_tokens"),
        "planned_step_seconds": cost.step(work).seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--gpus", type=int, nargs="+", default=[2, 8, 64])
    parser.add_argument("--gpu", choices=CARDS, default="H200")
    parser.add_argument("--mean-tokens", type=float, default=3600)
    parser.add_argument("--trained-share", type=float, default=0.5)
    options = parser.parse_args()
    for gpus in options.gpus:
        work = options.mean_tokens, options.trained_share
        result = simulate(options.settings, gpus, options.gpu, *work)
        print(json.dumps({"simulated": result}), flush=True)


if __name__ == "__main__":
    main()
