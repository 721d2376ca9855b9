"""Exact results of small seeded runs, which a refactor must leave as they are.

python -m benchmarks.losses [key=value ...] > before.txt    # then again afterwards, and diff
"""

import hashlib
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from pepo_launch.cli import main as pepo
from pepo_rl.runs.folder import RunFolder
from tests.workshop import build_workshop, tiny_words

COMMON = "run.deterministic=true run.steps=3 learner.updates_per_step=2 learner.lr=1e-3 data.eval=auto"
SETUPS = [
    "method=pepo",
    "method=top_proximal learner.zero_stage=3 learner.max_tokens_per_micro_batch=150",
    "method=pespo rollout.prompts_per_step=24 advantage.first_pass=2",
    "method=entropy_adv loss.anchor=learner loss.importance_cap=2 loss.kl=0.1 loss.entropy_bonus=0.1",
    "method=grpo loss.objective=gspo rollout.refill_rounds=2 rollout.group_size=2 loss.length_buffer=4",
    "method=pepo model.dtype=bf16 learner.zero_stage=2 learner.lora_rank=4 learner.lora_alpha=6",
]


def main(*extra: str) -> None:
    show = partial(print, file=sys.stdout)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        workshop = build_workshop(Path(scratch))
        for number, setup in enumerate(SETUPS):
            run = RunFolder(workshop / f"run-{number}")
            words = tiny_words(workshop, run.path, *COMMON.split(), *setup.split(), *extra)
            assert pepo(["train", *words]) == 0
            show(setup)
            for line in run.metrics():
                show("  step {step}: loss {loss!r}, gradient norm {grad_norm!r}".format(**line))
            show("  weights", hashlib.sha256((run.model / "model.safetensors").read_bytes()).hexdigest())


if __name__ == "__main__":
    main(*sys.argv[1:])
