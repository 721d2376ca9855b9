"""Each folder of examples/, on a tiny model."""

import json
import os
import random
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

import pepo_launch
from pepo_launch import api
from pepo_launch.cli import main
from pepo_launch.sweeps import runner as sweep
from pepo_rl.runs.folder import RunFolder
from tests.reference import saved_rows
from tests.rollout.talker import save_talker

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"
ALWAYS_UPDATES = "loss.entropy_bonus=0.01"  # a random model earns none of their rewards


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def example(tiny_run, monkeypatch):
    """Runs the README's commands. The workshop's words stand in for all but the keys that are named."""
    monkeypatch.setattr(sweep, "_run", lambda cell, requests: main(["train", *cell.words]))

    def run(name, *own, more=()):
        tiny = [
            word
            for word in tiny_run("", "run.steps=2", *more)
            if word in more or not word.startswith(("run.dir", *own))
        ]
        lines = (EXAMPLES / name / "README.md").read_text().splitlines()
        for words in (line.split()[1:] for line in lines if line.startswith("pepo ")):
            words = [word.replace("examples/", f"{EXAMPLES}/") for word in words]
            assert main(words + tiny * (words[0] == "train")) == 0
        return [RunFolder(path.parent) for path in sorted(Path("runs").rglob("run.json"))]

    return run


def test_countdown(example):
    [run] = example("countdown", "data.", "reward", more=[ALWAYS_UPDATES])
    assert {"reward_part/tagged", "reward_part/solved"} <= run.metrics()[0].keys()
    assert all(row["response"].startswith("<answer>") for row in saved_rows(run, 1))
    solved, problem = (
        runpy.run_path(str(EXAMPLES / "countdown/rewards.py"))["solved"],
        SimpleNamespace(nums=[2, 3, 4], target=10),
    )
    answers = {" 2*3 + 4": 1, "4+3*2": 1, "10": 0, "2+3+4": 0, "2**3+4": 0, "2*3+4+": 0, "(2)(3)(4)": 0}
    assert {text: solved(f"<answer>{text}</answer>", problem) for text in answers} == answers


def test_calculator(example, tmp_path, capsys, monkeypatch):
    model = f"model.path={save_talker(tmp_path / 'talker')}"
    [run] = example("calculator", "data.", "reward", more=[model, "data.eval_limit=8", ALWAYS_UPDATES])
    assert run.metrics()[0]["turns"] >= 1
    monkeypatch.setattr(sys, "argv", ["", str(run.path)])
    runpy.run_path(str(EXAMPLES / "calculator/valid_calls.py"))
    assert capsys.readouterr().out.count("% right") == 2
    calculate = runpy.run_path(str(EXAMPLES / "calculator/tools.py"))["calculate"]
    assert [calculate(text) for text in ("(999 + 999) * 999", " -1 / 4")] == ["1996002", "-0.25"]
    with pytest.raises(ValueError):
        calculate("print(1)")


def test_the_labs_checker_and_examples():
    route, chance = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "lab/route.py"))), random.Random(0)
    for problem in chance.sample(route.problems(), 50):
        right, sloppy = (
            route.example(problem, chance, dict.fromkeys(route.MOVES, 0)),
            route.example(problem, chance),
        )
        assert route.solved(right, problem) == 1 and len(right.split()) == len(sloppy.split())
    problem = {"start": [0, 0], "goal": [1, 1]}
    routes = {"east north": 1, "north east": 1, "east": 0, "east east": 0, "east north east west": 0}
    texts = {moves: "".join(f"So go {move}. " for move in moves.split()) for moves in routes}
    assert {moves: route.solved(text + "Done.", problem) for moves, text in texts.items()} == routes
    assert route.solved(texts["east north"], problem) == 0


@pytest.mark.long
def test_a_few_steps_of_each_stage_of_the_lab(monkeypatch, capsys):
    monkeypatch.setattr(sweep, "_run", lambda cell, requests: main(["train", *cell.words]))
    monkeypatch.syspath_prepend(EXAMPLES / "lab")
    few = ["run.steps=2", "data.eval_limit=2", "rollout.prompts_per_step=2"]
    script = (EXAMPLES / "lab/run.sh").read_text().replace("examples/", f"{EXAMPLES}/")
    for program, *words in (line.split() for line in script.splitlines() if line.startswith("p")):
        if program == "python":
            if "decisions" in words[0]:  # so small a run never decides, so it is given a response that does
                plant_an_example(next(Path("runs/lab/methods").glob("*pepo*")))
                words[1] = str(next(Path("runs/lab/methods").glob("*pepo*")))
            monkeypatch.setattr(sys, "argv", words)
            runpy.run_path(words[0], run_name="__main__")
        elif "-m" in words:
            assert (
                main([*words, *few, "method=grpo,pepo", "seed=0", "rollout.max_new_tokens=8", ALWAYS_UPDATES])
                == 0
            )
        else:
            assert main(words + few * (words[0] == "train")) == 0
    assert "| H | 1.000 ± nan | 1.000 ± nan | 1.000 ± nan |" in capsys.readouterr().out


def plant_an_example(run):
    """Its decisions alone have entropy."""
    tokenizer = Tokenizer.from_file(str(run / "tokenizer/tokenizer.json"))
    text = json.loads(Path("runs/lab/test.jsonl").read_text().splitlines()[0])["response"]
    encoded = tokenizer.encode(text)
    assert 150 < len(encoded.ids) < 400
    entropies = [float(text[:start].endswith(" go")) for start, _ in encoded.offsets]
    row = {"problem_id": "a", "response_ids": encoded.ids, "entropies": entropies}
    pq.write_table(pa.Table.from_pylist([row]), run / "rollouts/step-000001.parquet")


@pytest.mark.long
def test_own_loss(example):
    runs = example("own_loss", "learner.updates_per_step")
    assert ["custom/widened" in run.metrics()[0] for run in runs] == [True] * 4 + [False] * 2


def test_credit_rules(example):
    runs = {run.settings()["credit"]["function"].rpartition(":")[2]: run for run in example("credit_rules")}
    rows = saved_rows(runs["surprisal_band"], 1)
    for row in rows:
        ratio = -np.array(row["logprobs"]) / row["entropies"]
        assert np.allclose(row["token_advantages"], row["advantage"] * ((ratio >= 0.2) & (ratio <= 2)))
    assert runs["surprisal_band"].settings()["rollout"]["entropy_temperature"] == 0.9
    group = [row for row in saved_rows(runs["entropy_and_progress"], 1) if row["group"] == 0]
    pooled = np.concatenate([row["entropies"] for row in group])
    for row in group:  # the policy has not moved yet, so there is no progress
        gate = 1 / (1 + np.exp((pooled.mean() - row["entropies"]) / pooled.std()))
        assert np.allclose(row["token_advantages"], gate * row["advantage"], atol=5e-3)


@pytest.mark.long
def test_the_trl_script(workshop):
    command = [sys.executable, EXAMPLES / "from_trl/with_trl.py", workshop / "model", "2"]
    variables = os.environ | {"HF_HUB_OFFLINE": "1"}
    variables.pop("LOCAL_RANK", None)  # an earlier test's learner set it, and TRL would wait for other ranks
    ended = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert ended.stdout.splitlines()[-1:] == ["2 steps"], ended.stderr


@pytest.mark.long
def test_its_port(workshop, monkeypatch, capsys):
    inline = {"cluster.mode": "inline", "rollout.engine": "transformers"}
    monkeypatch.setattr(pepo_launch, "train", lambda settings: api.train(settings | inline))
    monkeypatch.syspath_prepend(EXAMPLES / "from_trl")
    monkeypatch.setattr(sys, "argv", ["with_pepo.py", str(workshop / "model"), "2"])
    runpy.run_path(str(EXAMPLES / "from_trl/with_pepo.py"))
    assert capsys.readouterr().out.startswith("2 steps")
    assert all(line["reward_part/brief"] < 0 for line in RunFolder(Path("runs/with_pepo")).metrics())
