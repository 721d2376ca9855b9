"""Run folders written by hand, with known numbers."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pepo_rl.config.schema import Config
from pepo_rl.config.secrets import stored
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.rollouts import SCHEMA
from tests.folders import score_line

TOKENIZER = Tokenizer(
    models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
)
TOKENIZER.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
TOKENIZER.decoder = decoders.ByteLevel()

HEALTHY = {
    "reward": 0.5,
    "entropy": 0.6,
    "logprob_mismatch": 1e-5,
    "clipped": 0.001,
    "truncated": 0.02,
    "groups_without_signal": 0.2,
    "verifier_errors": 0,
    "verifier_timeouts": 0,
    "response_tokens": 1000,
    "response_length": 10,
    "grad_norm": None,
    "rollout_seconds": 6,
    "train_seconds": 3,
    "driver_cpu_seconds": 9,
    "step_seconds": 10,
}


def save_run(path, *, steps=2, status="finished", metrics=lambda step: {}, scores=(), settings=(), **facts):
    folder, config = RunFolder(path), stored(Config())
    for key, value in ({"run.steps": steps, "model.dtype": "fp32"} | dict(settings)).items():
        group, _, name = key.rpartition(".")
        (config[group] if group else config)[name] = value
    for part in ("eval", "rollouts", "tokenizer"):
        (path / part).mkdir(parents=True)
    TOKENIZER.save(str(path / "tokenizer" / "tokenizer.json"))
    folder.config_file.write_text(yaml.safe_dump(config))
    folder.run_file.write_text(json.dumps({"format": 1, "status": status, **facts}))
    lines = [HEALTHY | {"step": step} | metrics(step) for step in range(1, steps + 1)]
    folder.metrics_file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    lines = [score_line(step, name, value) for step, name, value in scores]
    folder.scores_file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def rollout(text, *, group=0, sample=0, reward=0.0, advantage=0.0, prompt="Why?", **columns):
    ids = TOKENIZER.encode(text).ids
    entropies, logprobs, weights = np.random.default_rng([group, sample]).exponential(size=(3, len(ids)))
    return {
        "group": group,
        "sample": sample,
        "update": 1,
        "source": "sums",
        "problem_id": f"p{group}",
        "prompt_ids": TOKENIZER.encode(prompt).ids,
        "response_ids": ids,
        "response": text,
        "logprobs": (-logprobs).tolist(),
        "entropies": entropies.tolist(),
        "finish_reason": "stop",
        "policy_version": 0,
        "status": "ok",
        "detail": "",
        "score": reward,
        "reward": reward,
        "advantage": advantage,
        "token_advantages": (advantage * weights).tolist(),
    } | columns


def save_rollouts(folder, step, rows):
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), folder.rollouts_file(step))
