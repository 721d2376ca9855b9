import csv
from dataclasses import asdict

import numpy as np
import pytest
import yaml

from pepo_launch.cli import main
from pepo_rl.config.schema import Config
from pepo_rl.records import CreditedGroup, Problem, Prompt, Rollout
from pepo_rl.runs.files import write_json
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.records import FORMAT
from pepo_rl.runs.rollouts import write_rollouts


def _rollout(group, sample, entropies, score, ids=None):
    return Rollout(
        response_ids=np.zeros(len(entropies), np.int32) if ids is None else np.array(ids, np.int32),
        logprobs=np.zeros(len(entropies), np.float32),
        entropies=np.array(entropies, np.float32),
        finish_reason="stop",
        policy_version=0,
        prompt_ids=np.arange(3, dtype=np.int32),
        problem_id=f"$p_{group}^^$",
        source="made up",
        group=group,
        sample=sample,
        response="",
        status="ok",
        score=score,
        reward=score,
    )


@pytest.fixture
def made_up(tmp_path):
    """Saves a run. Each step lists prompts, and each prompt its (entropies, score[, ids]) responses."""

    def save(*steps, name="made-up"):
        folder = RunFolder(tmp_path / name)
        write_json(folder.run_file, {"format": FORMAT, "status": "finished"})
        folder.config_file.write_text(yaml.safe_dump(asdict(Config())))
        for step, prompts in enumerate(steps, 1):
            groups = []
            for group, responses in enumerate(prompts):
                rollouts = tuple(_rollout(group, i, *response) for i, response in enumerate(responses))
                credit = tuple(rollout.logprobs for rollout in rollouts)
                prompt = Prompt(Problem("p", [], None), None, group, "")
                groups.append(CreditedGroup(prompt, group, 1, rollouts, np.zeros(len(rollouts)), credit))
            write_rollouts(folder.rollouts_file(step), groups)
        return folder

    return save


@pytest.fixture
def analyze(tmp_path):
    """Runs the command, checks that it drew both files, and returns the rows of its CSV."""

    def run(analysis, *words):
        stem = tmp_path / "out" / analysis
        assert main(["analyze", analysis, *map(str, words), "--out", str(stem.parent)]) == 0
        assert stem.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
        assert stem.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
        with stem.with_suffix(".csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    return run
