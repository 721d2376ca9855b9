"""Thirty kills at random moments: python -m benchmarks.kills [--seed N] [--runs NAME ...]

Every run must finish with each step once, end where plain AdamW over its rollouts ends, and leave no process.
"""

import argparse
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

from benchmarks.sabotage import Fault, read_plan, write_plan
from tests.jobs import Job
from tests.reference import assert_matches_plain_torch, saved_rows
from tests.workshop import build_workshop, tiny_words

VICTIMS, PHASES = ("driver", "engine", "learner", "reward"), ("generation", "sync", "save")
KILLS_PER_RUN, STEPS = 6, 20
RUNS = {
    "shared": "",
    "streamed": "cluster.share_devices=false learner.updates_per_step=2",
    "stale_tracker": "run.max_staleness=1 method=pespo advantage.first_pass=0 rollout.group_size=1",
    "two_by_two": "cluster.share_devices=false rollout.workers=2 learner.workers=2 learner.zero_stage=3",
    "vllm": "cluster.share_devices=false rollout.engine=vllm",
}


def plans(seed: int) -> dict[str, list[Fault]]:
    """Every pair of victim and phase occurs at least twice."""
    rng = random.Random(seed)
    pairs = [(victim, phase) for victim in VICTIMS for phase in PHASES]
    pairs = 2 * pairs + rng.sample(pairs, KILLS_PER_RUN * len(RUNS) - 2 * len(pairs))
    rng.shuffle(pairs)
    return {
        name: [
            Fault(*pairs.pop(), step, rng.random(), rng.randrange(2 if name == "two_by_two" else 1))
            for step in sorted(rng.sample(range(3, STEPS - 6), KILLS_PER_RUN))
        ]
        for name in RUNS
    }


def survive(words: list[str], faults: list[Fault], folder: Path) -> Counter[str]:
    write_plan(plan := folder / "plan.json", faults)
    seen: Counter[str] = Counter()
    while True:
        job = Job(words, folder, plan)
        status = job.watch()
        assert status in (0, -9) and "Traceback" not in job.output, job.output
        assert not job.survivors(seconds=30), job.survivors(0)
        seen.update(
            engines_replaced=job.output.count("Replacing it"),
            learners_restarted=job.output.count("Starting the workers again"),
            commands=1,
        )
        if status == 0:
            break
    assert not read_plan(plan), "the run ended before every kill was made"
    metrics = job.folder.metrics()
    assert [line["step"] for line in metrics] == list(range(1, STEPS + 1))
    assert len({len(saved_rows(job.folder, step)) for step in range(1, STEPS + 1)}) == 1
    assert not any(line["verifier_errors"] for line in metrics)
    assert_matches_plain_torch(job.folder)
    return seen + Counter(f"killed_{fault.victim}" for fault in faults)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # for the reference
    with tempfile.TemporaryDirectory() as scratch:
        workshop = build_workshop(Path(scratch))
        for name in arguments.runs:
            (folder := Path(scratch, name)).mkdir()
            settings = [
                "cluster.mode=ray",
                "cluster.max_restarts=9",
                "checkpoint.every=2",
                f"run.steps={STEPS}",
            ]
            words = tiny_words(
                workshop,
                folder / "run",
                *settings,
                "learner.lr=3e-4",
                "rollout.group_size=4",
                *RUNS[name].split(),
            )
            print(name, json.dumps(survive(words, plans(arguments.seed)[name], folder)), flush=True)


if __name__ == "__main__":
    sys.exit(main())
