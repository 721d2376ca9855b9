"""A key that takes text gets what was typed, or a refusal that names it."""

import random
import re
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from pepo_launch.settings.resuming import command_config
from pepo_launch.sweeps.cells import expand
from pepo_rl.config.diff import flatten
from pepo_rl.errors import UserError


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_force(*words):
    return flatten(asdict(command_config(words)))


def from_file(text, *words):
    Path("mine.yaml").write_text(text)
    return in_force("mine.yaml", *words)


def test_a_file_keeps_its_text():
    settings = from_file(
        r"""
x-sampling: &sampling {temperature: 0.8}
shared: &shared {lr: 1e-6}
learner: *shared
rollout:
  <<: *sampling
  stop: [1.10, "\n\nnot", no]
model.path: 007
data:
  train: [{path: 1e3, name: 2024-01-02, weight: 2}]
  instruction: 'Put #### 1 in \boxed{}.' # a comment
  system_prompt: Be brief. # a comment
  prefill: "\\boxed{"
  answer_column: on
reward: {function: "a:b", args: {at: 14:05, scale: 1.10, strict: true}}
run: {dir: 1.10, name: 14:05, steps: 010}
"""
    )
    expected = {
        "learner.lr": 1e-6,
        "rollout.temperature": 0.8,
        "rollout.stop": ["1.10", "\n\nnot", "no"],
        "model.path": "007",
        "data.train": [{"path": "1e3", "name": "2024-01-02", "weight": 2}],
        "data.instruction": r"Put #### 1 in \boxed{}.",
        "data.system_prompt": "Be brief.",
        "data.prefill": r"\boxed{",
        "data.answer_column": "on",
        "reward.args.at": "14:05",
        "reward.args.scale": 1.1,
        "reward.args.strict": True,
        "run.dir": "1.10",
        "run.name": "14:05",
        "run.steps": 10,
    }
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.parametrize(
    "text",
    [
        r'"Put the result in \boxed{}."',
        r'"Use \frac{a}{b}."',
        r'"2 \times 3"',
        r'"a \neq b"',
        r'"\sqrt{2}"',
        "End with #### and the number",
        "#### 5",
        "Give the # of apples",
        "None",
        "{answer}",
        "Answer: a number",
        "*Important*",
    ],
)
def test_what_is_ambiguous_is_refused_by_name(text):
    with pytest.raises(UserError, match=r"data\.instruction"):
        from_file(f"seed: 1\ndata:\n  holdout: 3\n  instruction: {text}\n")


def test_a_key_is_set_once_whatever_its_form():
    with pytest.raises(UserError, match=r"learner\.lr is set twice"):
        from_file("learner:\n  lr: 1e-6\nlearner.lr: 1e-4")


def test_files_that_hydra_opens_are_read_the_same_way():
    Path("other.yaml").write_text("model: {path: 1.10}\nrollout: {max_new_tokens: 48}")
    settings = from_file("defaults: [other]")
    assert [settings[key] for key in ("recipe", "model.path", "rollout.max_new_tokens")] == [
        "general",
        "1.10",
        48,
    ]
    Path("recipe").mkdir()
    Path("recipe/own.yaml").write_text('# @package _global_\ndata: {prefill: "\\boxed{"}')
    with pytest.raises(UserError, match=r"own\.yaml: data\.prefill"):
        from_file("recipe: own")


def test_the_command_line_keeps_its_text():
    typed = {"run.dir": "1.10", "model.path": "1e3", "data.train": "2024", "data.answer_column": "true"}
    settings = in_force(*(f"{key}={value}" for key, value in typed.items()), "rollout.stop=[1.10,END]")
    assert {key: settings[key] for key in typed} == typed and settings["rollout.stop"] == ["1.10", "END"]
    assert in_force("rollout.stop= END")["rollout.stop"] == [" END"]
    assert in_force("data.system_prompt='None'")["data.system_prompt"] == "None"
    sweep = expand(["model.path=1.10,1.1", "run.dir=2.50"])
    assert [in_force(*cell.words)["model.path"] for cell in sweep.cells] == ["1.10", "1.1"]
    assert sweep.folder == Path("2.50")


@pytest.mark.parametrize("word", ["data.system_prompt=None", "log.wandb=false", r'rollout.stop=["\times"]'])
def test_an_ambiguous_override_is_refused_by_name(word):
    with pytest.raises(UserError, match=re.escape(word.partition("=")[0])):
        in_force(word)


def test_any_text_in_single_quotes_arrives_whole():
    rng = random.Random(0)
    pieces = [*"\\'\"#:,{}[] é", "None", "1.10", r"\boxed", "####", "null"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(100)]
    arguments = {f"text{number}": text for number, text in enumerate(texts)}
    settings = from_file(
        yaml.dump({"reward": {"function": "a:b", "args": arguments}}, default_style="'", allow_unicode=True)
    )
    assert [settings[f"reward.args.{name}"] for name in arguments] == texts
