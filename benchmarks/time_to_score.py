"""`python -m benchmarks.time_to_score`: the tokens and seconds that each trainer needs to reach a score.

It starts from the lab's supervised model, which `make lab` trains, and resumes in runs/lab/time-to-score.
Each run has one core. Seconds are those of training steps, without start-up and evaluation.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise, product
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import peer
from pepo_launch.settings.resuming import command_config
from pepo_rl.runs.folder import RunFolder
from pepo_workers.cluster.environment import CPU_WORKER, environment

LAB, FOLDER = str(Path(__file__).parents[1] / "examples/lab/rl.yaml"), Path("runs/lab/time-to-score")
STEPS, EVERY = 30, 6  # a quarter more than the lab's, so that a slower seed still arrives
OURS = {
    "uniform": "method=grpo",
    "signal": "method=grpo data.selection=signal",
    "distill": f"method=distill teacher.path={FOLDER}/uniform-0/model rollout.group_size=1 learner.lr=2e-4",
}


class Point(NamedTuple):
    tokens: float
    seconds: float
    accuracy: float


def reached(curve: Iterable[Point], score: float) -> tuple[float, float]:
    """Tokens and seconds where the line between two evaluations first crosses the score."""
    for before, after in pairwise(curve):
        if after.accuracy >= score > before.accuracy:
            share = (score - before.accuracy) / (after.accuracy - before.accuracy)
            tokens, seconds, _ = (a + share * (b - a) for a, b in zip(before, after, strict=True))
            return tokens, seconds
    return math.inf, math.inf


def train(trainer: str, seed: int, trl_mode: str) -> None:
    folder, words = FOLDER / f"{trainer}-{seed}", [LAB, f"seed={seed}", f"run.steps={STEPS}"]
    if trainer in OURS:
        _pepo("train", *words, *OURS[trainer].split(), f"eval.every={EVERY}", f"run.dir={folder}")
    elif not (folder / "trl.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        peer.run_trl(command_config(words), trl_mode, folder, save_every=EVERY)


def curve(trainer: str, seed: int) -> Iterator[Point]:
    """TRL's checkpoints are scored by `pepo eval`, as far as they are asked for."""
    folder = FOLDER / f"{trainer}-{seed}"
    if trainer in OURS:
        lines = RunFolder(folder).metrics()
        costs = [(line["response_tokens"], line["step_seconds"]) for line in lines]
    else:
        costs = json.loads((folder / "trl.json").read_text())["steps"]
    tokens, seconds = ([0, *accumulate(own)] for own in zip(*costs, strict=True))
    for step in range(0, STEPS + 1, EVERY):
        if trainer in OURS or not step:
            scores = RunFolder(folder if trainer in OURS else FOLDER / f"uniform-{seed}").scores()
            [score] = [own for own in scores if own.step == step]
        else:
            model, scored = folder / f"trl/checkpoint-{step}", folder / f"eval-{step}"
            _pepo("eval", LAB, f"model.path={model}", f"seed={seed}", f"run.dir={scored}")
            [score] = RunFolder(scored).scores()
        yield Point(tokens[step], seconds[step], score.accuracy)


def _pepo(*words: str) -> None:
    subprocess.run([sys.executable, "-m", "pepo_launch", *words], check=True, stdout=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="*", choices=["signal", "trl", "distill"], default=None)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--score", type=float, help="by default the uniform draw's median at the lab's last step"
    )
    parser.add_argument("--trl-mode", choices=peer.MODES, default="vllm")
    options = parser.parse_args()
    trainers = ["uniform", *(["signal", "trl", "distill"] if options.against is None else options.against)]
    seeds, last = range(options.seeds), command_config([LAB]).run.steps // EVERY
    with (
        environment(CPU_WORKER | {"OMP_NUM_THREADS": "1"}),
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as cores,
    ):
        # Trainers take turns, so that the machine's drift falls on all. The teacher is the first run's model.
        for stage in ([name for name in trainers if name != "distill"], {"distill"} & set(trainers)):
            list(cores.map(lambda run: train(run[1], run[0], options.trl_mode), product(seeds, stage)))
        score = options.score or median(list(curve("uniform", seed))[last].accuracy for seed in seeds)
        for trainer in trainers:
            costs = cores.map(reached, [curve(trainer, seed) for seed in seeds], len(seeds) * [score])
            tokens, seconds = (sorted(own) for own in zip(*costs, strict=True))
            result = {"score": score, "median_tokens": median(tokens), "median_seconds": median(seconds)}
            print(json.dumps({trainer: result | {"tokens": tokens, "seconds": seconds}}), flush=True)


if __name__ == "__main__":
    main()
