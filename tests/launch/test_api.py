"""`pepo_launch.train`, as a notebook calls it."""

import importlib
import json
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import yaml
from datasets import Dataset

import pepo_launch
from pepo_launch.cli import main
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
