"""Measures the built-in rewards through the real pool, on public data that is not part of the project.

python benchmarks/grading.py math FOLDER            agreement with stored verdicts, and speed
python benchmarks/grading.py code FOLDER [--load N]  programs known to be right, beside N busy processes
"""

import argparse
import contextlib
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from pepo_rl.config.reward import RewardConfig
from pepo_rl.records import Problem, Prompt, Verdict
from pepo_rl.rewards.pool import RewardPool
from pepo_rl.system.child import Child


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def grade(config: RewardConfig, rows: list[dict[str, Any]]) -> tuple[list[Verdict], float, float]:
    """The verdicts, and the CPU seconds of this process and of the workers, their start included."""
    prompts = [Prompt(Problem("", [], row.get("answer"), row), np.zeros(0, np.int32), 0, "") for row in rows]
    own, children = time.process_time(), sum(os.times()[2:4])
    with RewardPool(config) as pool:
        futures = [
            pool.submit(prompt, row["response"], False) for prompt, row in zip(prompts, rows, strict=True)
        ]
        verdicts = [future.result() for future in futures]
    return verdicts, time.process_time() - own, sum(os.times()[2:4]) - children


def measure_math(folder: Path) -> None:
    for name in ("math_edge_cases", "math_graded"):
        rows = read(folder / f"{name}.jsonl")
        verdicts, driver, workers = grade(RewardConfig(workers=1), rows)
        differing = Counter(
            (row["answer"], verdict.detail, row["correct"])
            for row, verdict in zip(rows, verdicts, strict=True)
            if verdict.score != row["correct"]
        )
        print(
            f"{name}: {differing.total()} of {len(rows)} differ; {dict(Counter(v.status for v in verdicts))}"
        )
        for (gold, answer, label), count in differing.items():
            print(f"  {count} with the gold {gold!r} and the answer {answer!r}, labelled {label}")
    _, idle_driver, start = grade(RewardConfig(workers=1), rows[:1])
    print(f"responses per CPU second: {len(rows) / (driver + workers):.0f} with the worker's start", end="")
    print(f" ({start:.2f} s), {len(rows) / (driver + workers - idle_driver - start):.0f} without")
    print(f"the driver's share: {driver / len(rows) * 1e6:.0f} µs a verdict")


def measure_code(folder: Path) -> None:
    sets = {
        "humaneval": [
            row | {"response": f"```python\n{row['prompt']}{row['canonical_solution']}\n```"}
            for row in read(folder / "humaneval.jsonl")
        ],
        "kodcode_60": [
            row | {"response": f"```python\n{row['solution']}\n```"}
            for row in read(folder / "kodcode_60.jsonl")
        ],
        "lcb_graded_200": [row for row in read(folder / "lcb_graded_200.jsonl") if row["passed_all_tests"]],
    }
    failures = 0
    for name, rows in sets.items():
        verdicts, driver, workers = grade(RewardConfig(name="code"), rows)
        failed = [(number, verdict) for number, verdict in enumerate(verdicts) if verdict.score != 1]
        cost = (driver + workers) / len(rows)
        print(f"{name}: {len(rows) - len(failed)} of {len(rows)} pass, at {cost:.2f} CPU seconds each")
        for number, verdict in failed:
            print(f"  {number}: {verdict!r}")
        failures += len(failed)
    if failures:
        sys.exit(f"{failures} right programs failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reward", choices=["math", "code"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--load", type=int, default=0)
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        for _ in range(args.load):
            stack.callback(Child([sys.executable, "-c", "while True: pass"], []).kill)
        (measure_math if args.reward == "math" else measure_code)(args.folder)


if __name__ == "__main__":
    main()
