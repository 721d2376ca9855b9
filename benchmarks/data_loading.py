"""Time and peak memory of `load_corpus` on a file of distinct problems, on a first and a second start."""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

STORY = (
    "A warehouse starts the week with {a} crates. On each of the next three days a lorry brings {b} more, "
    "and on Friday the manager sends 17 crates to a shop across town. How many crates are left on Saturday?"
)


def write_rows(path: Path, rows: int) -> None:
    with path.open("w") as file:
        for row in range(rows):
            a, b = 100 + row, 2 + row % 97
            problem = {"question": STORY.format(a=a, b=b), "answer": a + 3 * b - 17, "difficulty": row % 10}
            file.write(json.dumps(problem) + "\n")


def measure(path: Path, rows: int, model: str, start: str) -> None:
    from transformers import AutoTokenizer

    from pepo_rl.config.data import DataConfig
    from pepo_rl.data.corpus import load_corpus
    from pepo_rl.data.prompts import PromptRenderer

    renderer = PromptRenderer(AutoTokenizer.from_pretrained(model))
    before, cpu, wall = peak_mib(), time.process_time(), time.perf_counter()
    corpus = load_corpus(DataConfig(train=str(path)), reward="math", renderer=renderer, seed=0)
    corpus.draw(1, 64)
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    assert len(corpus.train) + len(corpus.evals["holdout"]) == rows
    print(
        f"{start} start, {rows:,} rows, {path.stat().st_size >> 20} MiB: {cpu:.1f} s of CPU, "
        f"{wall:.1f} s elapsed, peak {peak_mib()} MiB ({before} MiB before loading)"
    )
    if start == "second":
        for selection in ("signal", "benchmarks.data_loading:easy_first"):
            print(f"data.selection={selection}: {1000 * selection_seconds(corpus, selection):.1f} ms a step")


def easy_first(history: Any) -> Any:
    return np.where(history.visits > 0, history.mean_score + 0.1, 1.0)


def selection_seconds(corpus: Any, selection: str) -> float:
    """The median, to draw and record the paper's 64 prompts. It includes rendering them."""
    from pepo_launch.settings.compose import load_config
    from pepo_rl.training.selection import Selection

    chooser, seconds = Selection(load_config([f"data.selection={selection}"]), corpus, None), []
    rollouts = [SimpleNamespace(score=n % 2, reward=n % 2, has_score=True) for n in range(8)]
    for step in range(1, 51):
        began = time.perf_counter()
        prompts = chooser.draw(step, 64, 0)
        groups: Any = [SimpleNamespace(prompt=prompt, rollouts=rollouts, replaced=()) for prompt in prompts]
        chooser.record(step, groups)
        seconds.append(time.perf_counter() - began)
    return float(np.median(seconds))


def peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_DATASETS_CACHE"] = folder
        write_rows(path := Path(folder, "problems.jsonl"), arguments.rows)
        for start in ("first", "second"):
            process = multiprocessing.get_context("spawn").Process(
                target=measure, args=(path, arguments.rows, arguments.model, start)
            )
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
