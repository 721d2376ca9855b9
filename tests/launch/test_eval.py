import json
from statistics import fmean

import numpy as np
import pytest

from pepo_launch.cli import main
from pepo_launch.commands.eval import settings
from pepo_rl.runs.folder import RunFolder

HERE = [
    "cluster.mode=inline",
    "rollout.engine=transformers",
    "rollout.cpu_cache_gib=0.05",
    "reward.workers=1",
]


@pytest.fixture(scope="module")
def run(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    assert main(["train", *tiny_run(folder, "data.eval=auto", "learner.lr=0.03")]) == 0
    return RunFolder(folder)


@pytest.fixture
def evaluate(workshop, tmp_path):
    def command(*words):
        model = [f"model.path={workshop / 'model'}", "rollout.max_new_tokens=6", *HERE]
        reward = ["reward=custom", f"reward.function={workshop / 'rewards.py'}:parity"]
        return main(["eval", *model, *reward, f"run.dir={tmp_path / 'out'}", *words])

    return command


def samples(folder, step, name):
    return [json.loads(line) for line in (folder.samples(step) / f"{name}.jsonl").read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_is_scored_with_its_own_settings_and_left_alone(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    before = contents(run.path)
    assert main(["eval", f"model.path={run.path}"]) == 0
    [folder] = map(RunFolder, tmp_path.glob("runs/eval-run-*"))
    assert samples(folder, 1, "holdout") == samples(run, 1, "holdout") != samples(run, 0, "holdout")
    assert folder.scores() == run.scores()[-1:]

    assert main(["eval", f"model.path={run.path}", f"run.dir={run.path}"]) == 2
    assert "holds a training run" in capsys.readouterr().err
    assert contents(run.path) == before

    assert main(["report", "runs", str(run.path), "--format=json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["settings"] for row in rows] == [{"method": "pepo", "command": c} for c in ("eval", "train")]


def test_a_checkpoint_and_an_unfinished_run_score_as_they_did_in_training(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train(
        "data.eval=auto", "eval.every=1", "learner.lr=0.03", "run.steps=2", "rollout.max_new_tokens=6"
    )
    run.run_file.write_text(json.dumps(run.facts() | {"status": "unfinished"}))
    assert samples(run, 1, "holdout") != samples(run, 2, "holdout")
    for step, path in [(1, "run/checkpoints/step-000001"), (2, "run")]:
        assert main(["eval", f"model.path={path}"]) == 0
        [folder] = [RunFolder(p.parents[1]) for p in tmp_path.glob(f"runs/eval-run-*/eval/step-00000{step}")]
        assert samples(folder, step, "holdout") == samples(run, step, "holdout")
        assert folder.scores() == [run.scores()[step]]
        assert not list(folder.path.rglob("*.safetensors"))


def test_words_and_a_recipe_change_only_their_part_of_a_runs_settings(run):
    config, _ = settings([f"model.path={run.path}", "eval.temperature=0.5", "reward=math"])
    assert (config.eval.temperature, config.reward.spec, config.rollout.max_new_tokens) == (0.5, "math", 20)
    config, _ = settings([f"model.path={run.path}", "recipe=qwen3_4b"])
    assert (config.model.path, config.data.eval[0], config.eval.temperature) == (
        str(run.model),
        "math500",
        None,
    )
    assert (config.rollout.max_new_tokens, config.rollout.temperature, config.reward.spec) == (
        4096,
        0.6,
        "math",
    )


def test_a_benchmark_gets_the_papers_protocol_unless_a_recipe_is_named():
    assert settings(["data.eval=aime24", "eval.samples=32"])[0].rollout.max_new_tokens == 4096
    assert settings(["data.eval=aime24", "recipe=quickstart"])[0].rollout.max_new_tokens == 48
    assert settings([])[0].data.eval == "auto"


def test_the_table_agrees_with_the_saved_samples_and_shows_the_papers_scores(
    evaluate, workshop, tmp_path, capsys
):
    sets = ",".join(
        f"{{path:{workshop / 'sums.jsonl'},name:{n}}}" for n in ("math500", "aime24", "aime25", "amc")
    )
    words = ["recipe=qwen3_4b", f"data.eval=[{sets}]", "data.eval_limit=5"]
    assert evaluate(*words) == 0
    table = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines() if line}
    rows = samples(RunFolder(tmp_path / "out"), 0, "aime24")
    scores = np.array([row["score"] for row in rows]).reshape(5, 16)
    error, cut = scores.mean(1).std(ddof=1) / 5**0.5, fmean(row["finish_reason"] == "length" for row in rows)
    expected = [5, 16, *(100 * x for x in (scores.mean(), error, scores.any(1).mean(), cut)), 25.62]
    assert 0 < scores.mean() < 1
    assert list(map(float, table["aime24"])) == pytest.approx(expected, abs=0.006)
    assert (table["math500"][1], table["math500"][-1], table["Mean"][-1]) == ("1", "79.80", "45.24")

    assert evaluate(*words, "eval.samples=2") == 2
    assert "holds an evaluation with other settings" in capsys.readouterr().err


def test_livecodebench_is_broken_down_by_difficulty_and_platform(evaluate, tmp_path, capsys):
    labels = [("easy", "atcoder"), ("easy", "leetcode"), ("hard", "leetcode"), ("hard", "leetcode")]
    rows = [
        {"question_content": f"Task {i}", "difficulty": difficulty, "platform": platform}
        for i, (difficulty, platform) in enumerate(labels)
    ]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "easy.py").write_text(
        "def only(response, problem):\n    return problem.difficulty == 'easy'\n"
    )
    data = f"data.eval=[{{path:{tmp_path / 'tasks.jsonl'},name:livecodebench}}]"
    assert evaluate(data, f"reward.function={tmp_path / 'easy.py'}:only") == 0
    text = " ".join(capsys.readouterr().out.split())
    assert (
        "difficulty: easy 100.00 difficulty: hard 0.00 platform: atcoder 100.00 platform: leetcode 33.33"
        in text
    )
    assert "livecodebench: temperature 0.2, top-p 0.95" in text


def test_mistakes_are_named(run, tmp_path, capsys):
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "status": "running"}))
    for words, message in [
        ([f"model.path={tmp_path}"], "its status is running"),
        ([f"model.path={run.path}", "method=grpo"], "trained already"),
        ([f"model.path={run.path}", "data.eval=null"], "nothing to evaluate on"),
        (["data.eval=absent.jsonl"], "no such file"),
    ]:
        assert main(["eval", *words, *HERE, f"run.dir={tmp_path / 'out'}"]) == 2
        assert message in capsys.readouterr().err
