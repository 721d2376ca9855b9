"""`pepo_launch.train`, as a notebook calls it."""

import importlib
import json
import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import yaml
from datasets import Dataset
from datasets.fingerprint import Hasher

import pepo_launch
from pepo_launch import api
from pepo_launch.cli import main
from pepo_launch.settings.compose import load_config
from pepo_launch.settings.python_values import Values
from pepo_rl.user_code.loading import forgetting, load_function, source_digest
from tests.rewards.grading import descendants
from tests.workshop import REWARDS


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cell(source):
    """What a notebook defines."""
    exec(compile(source, "<cell>", "exec"), names := {"__name__": "__main__"})
    return names


def weights(folder):
    return Path(folder, "model/model.safetensors").read_bytes()


@pytest.mark.slow
@pytest.mark.long
def test_words_a_file_and_python_give_the_same_weights(train, tiny_run, workshop, capsys):
    words = tiny_run("python", "run.steps=2")
    settings = {key: yaml.safe_load(value) for key, _, value in (word.partition("=") for word in words)}
    by_words = train("run.steps=2")
    Path("mine.yaml").write_text(yaml.safe_dump(settings))
    assert main(["train", "mine.yaml", "run.dir=file"]) == 0

    before, rows = descendants(), [json.loads(line) for line in (workshop / "sums.jsonl").open()]
    del settings["reward"]
    settings |= {"reward.function": cell(REWARDS)["parity"], "data.train": Dataset.from_list(rows)}
    first = pepo_launch.train(settings | {"run.steps": 1})
    assert [line["step"] for line in first.metrics] == [1] and first.model == first.dir / "model"
    with pytest.raises(ValueError, match=r"reward\.function was"):
        pepo_launch.train(settings | {"reward.function": cell(REWARDS.replace("% 2", "% 3"))["parity"]})
    assert descendants() <= before and "step 1/1" in capsys.readouterr().err
    first.dir.rename("moved")
    assert main(["train", "moved", "run.steps=2"]) == 0
    assert weights(by_words.path) == weights("file") == weights("moved")


def saved(function):
    spec = (values := Values()).named("reward.function", function, Path("inputs"))
    values.write(Path("inputs"))
    return spec


def test_a_function_has_one_name_in_every_process_until_it_is_edited():
    source = "WORDS = {'a', 'b', 'c'}\ndef one(): return 1\ndef f(r, p): return one() + len(WORDS)"
    script = (
        "import sys, pathlib; from pepo_launch.settings.python_values import Values\n"
        "exec(compile('\\n' * 3 + sys.argv[1], '/tmp/ipykernel_7/8.py', 'exec'))\n"
        "print(Values().named('reward.function', f, pathlib.Path('inputs')))"
    )
    elsewhere = subprocess.run(
        [sys.executable, "-c", script, source], capture_output=True, text=True, check=True
    )
    assert elsewhere.stdout.strip() == saved(cell(source)["f"])
    edits = [source, source.replace("return 1", "return 2"), source.replace(", 'c'", "")]
    specs = [saved(cell(edit)["f"]) for edit in edits]
    assert [load_function(spec, "")(0, 0) for spec in specs] == [4, 5, 3]
    assert len(set(map(source_digest, specs))) == 3


SCRIPT = """
import dataclasses, enum, functools, pathlib, sys, typing
from pepo_launch.settings.python_values import Values
Score = typing.NewType('Score', float)
PAIRS = {frozenset('ab'), frozenset('cd'), frozenset('ef')}
class Kind(enum.Enum): SHORT = 1
@dataclasses.dataclass
class Scale:
    by: int = 2
    @functools.cached_property
    def twice(self): return 2 * self.by
    @functools.cache
    def once(self): return self.by
@functools.lru_cache(maxsize=8)
def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
def f(response, problem):
    known = response in {'yes', 'no', 'maybe', None, ('a', 'b')}
    return Score(known + fibonacci(10) + Scale().twice + len(PAIRS) + Kind.SHORT.value)
values, folder = Values(), pathlib.Path('inputs')
print(values.named('reward.function', f, folder), values.named('reward.function', fibonacci, folder))
values.write(folder)
"""


def test_sets_and_cached_helpers_have_one_name_under_any_hash_seed_and_run():
    def specs(script, seed):
        command, environment = [sys.executable, "-c", script], os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output(command, env=environment, text=True).split()

    first, second, edited = (
        specs(SCRIPT, "1"),
        specs(SCRIPT, "2"),
        specs(SCRIPT.replace("n < 2", "n < 3"), "1"),
    )
    assert first == second and set(first).isdisjoint(edited)
    assert load_function(first[0], "")("no", None) == 1 + 55 + 4 + 3 + 1
    assert load_function(first[1], "").cache_parameters()["maxsize"] == 8


def test_a_function_that_the_first_release_could_resume_keeps_its_name():
    function = cell(
        "WORDS = {'a', 'b'}\ndef f(r, p): return r in WORDS or len(r) in {9, 1, 17} or r in {'c'}"
    )["f"]
    assert saved(function) == f"inputs/f-{Hasher.hash(function)}.pickle:f"


def test_the_module_of_a_cached_helper_is_watched(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("cached.py").write_text("import functools\n@functools.cache\ndef limit(): return 1")
    spec = saved(cell("from cached import limit\ndef f(r, p): return limit()")["f"])
    before = source_digest(spec)
    Path("cached.py").write_text("import functools\n@functools.cache\ndef limit(): return 2")
    assert source_digest(spec) != before
    del sys.modules["cached"]


def test_a_users_module_is_read_afresh_and_watched(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("helpers.py").write_text("def score(response, problem, scale=1): return scale")
    score = importlib.import_module("helpers").score
    specs = saved(score), saved(partial(score, scale=2))
    digests = list(map(source_digest, specs))
    Path("helpers.py").write_text("def score(response, problem, scale=1): return 10 * scale")
    del sys.modules["helpers"]
    assert set(map(source_digest, specs)).isdisjoint(digests)
    with forgetting():
        assert load_function(specs[1], "")(0, 0) == 20
    del sys.modules["helpers"]


def test_rows_are_told_from_a_mix_of_sources():
    rows, mix = [{"question": "?", "path": "a"}], [{"path": "gsm8k", "weight": 2}]
    named = Values().named("data.train", [{"path": rows, "weight": 1}, *mix], Path("in"))
    assert named[1:] == mix and named[0]["path"].endswith(".jsonl") and named[0]["weight"] == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"learner.rl": 1}, "did you mean learner.lr"),
        ({"learner": {"lr": -1}}, "learner.lr must be"),
        ({"model.path": object()}, "cannot be a object"),
        ({"data.train": [{"question": b"?"}]}, "it has a bytes"),
        ({"reward.function": partial(print, threading.Lock())}, "cannot be sent"),
    ],
)
def test_a_mistake_raises_and_writes_nothing(settings, cause):
    with pytest.raises(ValueError, match=cause):
        pepo_launch.train(settings)
    assert not list(Path().iterdir())


def test_a_variable_is_read_as_on_the_command_line_and_other_text_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE", "sk-123456789")
    monkeypatch.setattr(api, "_run", (commands := []).append)
    args = {"api_key": "${oc.env:JUDGE}", "template": "${answer}"}
    api.train({"reward.function": "my.py:judge", "reward.args": args, "run.dir": str(tmp_path)})
    assert load_config(commands[0]).reward.args == {"api_key": "sk-123456789", "template": "${answer}"}
