import json

import pytest

from pepo_launch.cli import main
from pepo_launch.settings.compose import load_config
from pepo_launch.settings.config_files import options
from pepo_launch.settings.resuming import command_config
from pepo_launch.sweeps.cells import expand
from pepo_rl.runs.folder import RunFolder
from tests.folders import run_json, score_lines

PAPER = {
    "qwen3_1_7b": "Qwen/Qwen3-1.7B",
    "qwen3_4b": "Qwen/Qwen3-4B",
    "llama3_2_3b": "meta-llama/Llama-3.2-3B-Instruct",
}


@pytest.mark.parametrize("recipe", PAPER)
def test_a_paper_recipe_has_the_papers_settings(recipe):
    config = load_config([f"recipe={recipe}"])
    rollout = config.rollout
    assert (config.recipe, config.model.path, config.data.train) == (recipe, PAPER[recipe], "deepmath")
    assert (rollout.prompts_per_step, rollout.group_size, rollout.max_new_tokens) == (64, 8, 4096)
    assert (rollout.temperature, rollout.top_p, rollout.entropy_temperature) == (0.6, 0.6, 1.0)
    assert (config.run.steps, config.learner.lr, config.learner.updates_per_step) == (500, 1e-6, 8)


@pytest.mark.parametrize(
    "words, expected",
    [
        ("recipe=single_stream", ("pespo", "tracker", "proximal", 1)),
        ("recipe=single_stream method=spo", ("spo", "tracker", "uniform", 1)),
        ("recipe=single_stream method=grpo", ("grpo", "group", "uniform", 8)),
        ("recipe=qwen3_4b method=grpo", ("grpo", "group", "uniform", 8)),
        ("recipe=single_gpu method=pespo", ("pespo", "tracker", "proximal", 1)),
    ],
)
def test_the_method_on_the_command_line_wins(words, expected):
    config = load_config(words.split())
    assert (config.method, config.advantage.name, config.credit.name, config.rollout.group_size) == expected


@pytest.mark.parametrize(
    ("words", "recipe"),
    [
        ("model.path=mine", "general"),
        ("data.train=mine.csv", "general"),
        ("data.eval=gsm8k", "general"),
        ("model.path=mine recipe=quickstart", "quickstart"),
        ("method=grpo data.eval=null", "quickstart"),
    ],
)
def test_the_default_recipe_follows_what_is_named(words, recipe, tmp_path):
    (file := tmp_path / "mine.yaml").write_text(words.replace(" ", "\n").replace("=", ": "))
    assert command_config(words.split()).recipe == command_config([str(file)]).recipe == recipe
    assert load_config(expand([str(file), "seed=0,1"]).cells[0].words).recipe == recipe


def test_general_is_for_real_work():
    config = load_config(["data.train=mine.csv"])
    assert (config.rollout.temperature, config.rollout.top_p, config.rollout.max_new_tokens) == (1, 1, 1024)
    assert (config.data.instruction, config.reward.last_number, config.data.eval) == (None, False, "auto")
    rates = ([], ["learner.lora_rank=8"], ["learner.lora_rank=8", "learner.lr=1e-6"])
    assert [load_config(["data.train=mine.csv", *words]).learner.lr for words in rates] == [1e-6, 1e-5, 1e-6]


def test_single_stream_measures_entropy_at_the_sampling_temperature():
    assert load_config(["recipe=single_stream", "rollout.temperature=0.8"]).rollout.entropy_temperature == 0.8


def test_own_training_data_keeps_the_benchmarks():
    data = load_config(["recipe=qwen3_4b", "data.train=mine.jsonl"]).data
    assert (data.train, data.eval) == ("mine.jsonl", ["math500", "aime24", "aime25", "amc"])


@pytest.mark.parametrize("recipe", options("recipe"))
@pytest.mark.long
def test_a_recipe_runs_with_only_model_data_and_sizes_changed(recipe, workshop, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    sums = workshop / "sums.jsonl"
    data = [f"data.train={sums}"] + (
        [] if recipe == "quickstart" else [f"data.eval={workshop / 'others.jsonl'}"]
    )
    if recipe == "livecodebench":
        code = tmp_path / "code.jsonl"
        tests = json.dumps([{"input": "1\n", "output": "1\n", "testtype": "stdin"}])
        code.write_text(json.dumps({"question_content": "Echo it.", "public_test_cases": tests}) + "\n")
        (unseen := tmp_path / "unseen.jsonl").write_text(code.read_text().replace("Echo", "Repeat"))
        data = [
            f"data.train=[{{path:{sums},weight:4}},{{path:{code},weight:3,reward:code}}]",
            f"data.eval=[{{path:{unseen},name:livecodebench,reward:code}}]",
        ]
    sizes = (
        "rollout.prompts_per_step=8 rollout.max_new_tokens=4 run.steps=1 data.eval_limit=2 reward.workers=1"
    )
    here = "cluster.mode=inline rollout.engine=transformers rollout.cpu_cache_gib=0.05"
    words = [f"recipe={recipe}", f"model.path={workshop / 'model'}", *data, *sizes.split(), *here.split()]
    words.append("loss.entropy_bonus=0.01")  # no answer is right, and a run must make an update
    assert main(["train", *words, f"run.dir={tmp_path / 'run'}"]) == 0

    run = RunFolder(tmp_path / "run")
    assert (run_json(run)["status"], run.settings()["recipe"]) == ("finished", recipe)
    name = {"quickstart": "holdout", "livecodebench": "livecodebench"}.get(recipe, "others")
    assert [(score["step"], score["name"]) for score in score_lines(run)] == [(0, name), (1, name)]
    assert ("reward/code" in run.metrics()[0]) == (recipe == "livecodebench")
    assert (run.model / "model.safetensors").is_file()
