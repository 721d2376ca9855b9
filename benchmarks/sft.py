"""`python -m benchmarks.sft`: method=sft beside TRL's SFTTrainer with packing, in alternating runs.

Both make one epoch over the same rows, in as many updates. The first update of each is not counted.
"""

import argparse
import json
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.work import MODEL, RATE
from pepo_rl.data.word_problems import word_problems
from pepo_rl.model.files import locate_model
from pepo_rl.runs.folder import RunFolder
from pepo_workers.cluster.environment import CPU_WORKER, environment

STEPS, ROWS_PER_STEP, PACKED_TOKENS = 4, 8, 1024


def write_rows(path: Path) -> None:
    """Prompts of about 80 tokens, and responses of 30 to 250."""
    draw, texts = random.Random(0), [row["question"] for _, row in word_problems("test")]
    rows = [
        {
            "prompt": [{"role": "user", "content": " ".join(draw.sample(texts, 2))}],
            "completion": [
                {"role": "assistant", "content": " ".join(draw.sample(texts, draw.randint(1, 9)))}
            ],
        }
        for _ in range(STEPS * ROWS_PER_STEP)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def ours(rows: Path, folder: Path) -> float:
    words = [f"model.path={MODEL}", f"data.train={rows}", "data.eval=null", f"run.dir={folder}"]
    words += [f"rollout.prompts_per_step={ROWS_PER_STEP}", f"run.steps={STEPS}", f"learner.lr={RATE}"]
    words += ["method=sft", "cluster.mode=inline", "checkpoint.final=false"]
    subprocess.run([sys.executable, "-m", "pepo_launch", "train", *words], check=True, stdout=sys.stderr)
    lines = RunFolder(folder).metrics()[1:]
    return sum(line["trained_tokens"] for line in lines) / sum(line["step_seconds"] for line in lines)


def theirs(rows: Path, folder: Path, strategy: str) -> float:
    import torch
    import trl
    from datasets import Dataset

    ends, tokens = [], []

    class Timed(trl.SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *args: Any) -> Any:
            tokens.append((self.state.global_step, int((inputs["labels"] != -100).sum())))
            return super().training_step(model, inputs, *args)

        def log(self, *args: Any) -> None:
            ends.append(time.perf_counter())

    gpu = torch.cuda.is_available()
    arguments = trl.SFTConfig(
        output_dir=str(folder),
        num_train_epochs=1,
        packing=True,
        packing_strategy=strategy,
        max_length=PACKED_TOKENS,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=RATE,
        gradient_checkpointing=False,  # on by default, and slower
        optim="adamw_torch_fused",
        bf16=gpu,
        use_cpu=not gpu,
        model_init_kwargs={"dtype": "float32"},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = Dataset.from_list(list(map(json.loads, rows.read_text().splitlines())))
    Timed(str(locate_model(MODEL)), arguments, train_dataset=dataset).train()
    return sum(count for step, count in tokens if step) / (ends[tokens[-1][0]] - ends[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--packing", default="bfd", help="TRL's packing_strategy")
    options = parser.parse_args()
    results: dict[str, list[float]] = {"pepo": [], "trl": []}
    # The peer gets the allocator settings that our own workers get.
    with tempfile.TemporaryDirectory() as scratch, environment(CPU_WORKER):
        write_rows(rows := Path(scratch, "rows.jsonl"))
        for turn in range(options.rounds):
            results["pepo"].append(ours(rows, Path(scratch, f"pepo-{turn}")))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results["trl"].append(
                    process.submit(theirs, rows, Path(scratch, "trl"), options.packing).result()
                )
    print(json.dumps({"trained_tokens_per_second": results}))


if __name__ == "__main__":
    main()
