"""`python -m benchmarks.page`: the size, memory and opening time of the HTML report, on made-up runs."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from playwright.sync_api import sync_playwright

from pepo_rl.config.schema import Config
from pepo_rl.model.files import locate_model
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.records import FORMAT
from pepo_rl.runs.rollouts import SCHEMA

STEPS, PROBLEMS, GROUP, TOKENS = 500, 64, 8, 4096
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer
METHODS = ("grpo", "pepo", "pepo_all", "entropy_adv", "top_entropy", "top_proximal")
OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]

# Each runs in a process of its own. VmHWM is its peak, and unlike ru_maxrss it owes nothing to its parent.
_MEASURED = """
import re, sys, time
from pathlib import Path
from pepo_rl.reports.html.page import write_page
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.rollouts import read_rollouts
from pepo_rl.runs.tokenizer import run_tokenizer
path, began = Path(sys.argv[1]), time.process_time()
{work}
print(time.process_time() - began, re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


def write_step(path: Path) -> None:
    """Random tokens and numbers, which compress worse than real ones."""
    random, rows = np.random.default_rng(0), []
    for row in range(PROBLEMS * GROUP):
        group, sample = divmod(row, GROUP)
        entropies = random.exponential(0.5, TOKENS).astype(np.float32)
        reward = float(sample % 2)
        rows.append(
            {"group": group, "sample": sample, "update": 1, "source": "made_up", "problem_id": f"p{group}"}
            | {"prompt_ids": np.arange(500, 700, dtype=np.int32), "response": "word " * TOKENS}
            | {"response_ids": random.integers(20, 49_000, TOKENS, np.int32), "entropies": entropies}
            | {"logprobs": -random.exponential(0.5, TOKENS).astype(np.float32), "policy_version": 0}
            | {"finish_reason": "stop", "status": "ok", "detail": "", "score": reward, "reward": reward}
            | {"advantage": 2 * reward - 1, "token_advantages": (2 * reward - 1) * np.exp(entropies - 0.7)}
        )
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), path, compression="zstd", use_dictionary=False)


def write_run(folder: RunFolder, step_file: Path, method: str, seed: int) -> None:
    random, pace = np.random.default_rng([seed, METHODS.index(method)]), 1 + METHODS.index(method) / 4
    for part in ("rollouts", "eval", "tokenizer"):
        (folder.path / part).mkdir(parents=True)
    shutil.copy(locate_model(MODEL, weights=False) / "tokenizer.json", folder.path / "tokenizer")
    settings = asdict(Config()) | {"method": method, "seed": seed}
    settings["run"]["steps"] = STEPS
    folder.config_file.write_text(yaml.safe_dump(settings))
    folder.run_file.write_text(json.dumps({"format": FORMAT, "status": "finished"}))
    with folder.metrics_file.open("w") as metrics, folder.scores_file.open("w") as scores:
        for step in range(1, STEPS + 1):
            folder.rollouts_file(step).hardlink_to(step_file)
            left = np.exp(-pace * step / STEPS)
            noisy = {"reward": 0.7 - 0.4 * left, "entropy": 0.5 * left, "truncated": 0.2 * left}
            noisy |= {"clipped": 0.002, "groups_without_signal": 0.4, "logprob_mismatch": 0.01, "loss": 0.01}
            noisy |= {"grad_norm": 0.2, "rollout_seconds": 140, "train_seconds": 70, "sync_seconds": 2}
            line = {name: value * random.lognormal(0, 0.1) for name, value in noisy.items()}
            line["step_seconds"] = sum(value for name, value in line.items() if name.endswith("_seconds"))
            line |= {"step": step, "response_length": TOKENS, "response_tokens": PROBLEMS * GROUP * TOKENS}
            print(json.dumps(line | {"verifier_errors": 0, "verifier_timeouts": 0}), file=metrics)
            for name in ("math500", "aime24", "aime25", "amc") if step % 50 == 0 else ():
                accuracy = 0.6 - 0.3 * left + random.normal(0, 0.02)
                print(json.dumps({"step": step, "name": name, "accuracy": accuracy}), file=scores)


def cost(work: str, path: Path) -> dict[str, float]:
    command = [sys.executable, "-c", _MEASURED.format(work=work), str(path)]
    seconds, kib = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()
    return {"cpu_seconds": round(float(seconds), 1), "peak_mb": round(int(kib) * 1024 / 1e6)}


def opening_seconds(page: Path) -> dict[str, float]:
    """From asking for the file until the first problem is drawn, each time in a new browser context."""
    times, work = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        for _ in range(5):
            tab = browser.new_page()
            session = tab.context.new_cdp_session(tab)
            session.send("Performance.enable", {"timeDomain": "threadTicks"})
            began = time.perf_counter()
            tab.goto(page.as_uri())
            tab.wait_for_selector("#responses[aria-busy=false]")
            tab.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
            times.append(time.perf_counter() - began)
            metrics = {m["name"]: m["value"] for m in session.send("Performance.getMetrics")["metrics"]}
            work.append(metrics["TaskDuration"])  # CPU time, which other programs disturb far less
            tab.close()
    return {"wall": round(statistics.median(times), 2), "main_thread": round(statistics.median(work), 2)}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        step_file, run, sweep = (Path(scratch, name) for name in ("step.parquet", "run", "sweep"))
        write_step(step_file)
        write_run(RunFolder(run), step_file, "pepo", 0)
        for method in METHODS:
            for seed in range(3):
                write_run(RunFolder(sweep / f"method={method},seed={seed}"), step_file, method, seed)
        tokenizer = "tokenizer = run_tokenizer(RunFolder(path))"
        references = {
            "imports_and_tokenizer": cost(tokenizer, run),
            "and_one_step": cost(f"{tokenizer}; read_rollouts(RunFolder(path).rollouts_file(1))", run),
        }
        print(json.dumps(references), flush=True)
        for path in (run, sweep):
            making, page = cost("write_page(path)", path), path / "report.html"
            figures = {"page_mb": round(page.stat().st_size / 1e6, 1), "making": making}
            figures |= {"opening_seconds": opening_seconds(page), "load": round(os.getloadavg()[0], 1)}
            print(json.dumps({path.name: figures}), flush=True)


if __name__ == "__main__":
    main()
