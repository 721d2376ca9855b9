"""A resumed run takes what its folder holds wherever the command is silent."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from pepo_launch.settings.compose import load_config
from pepo_launch.settings.resuming import command_config, run_config, run_folder
from pepo_launch.sweeps.cells import expand
from pepo_rl.errors import UserError
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.lifecycle import running
from pepo_rl.runs.records import RunInfo
from pepo_rl.runs.resume import check_resumable

OLD = Path(__file__).parents[1] / "promises/edition_1"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def begun(words, **chosen_for_the_machine):
    """A folder with the settings of a run that has made one step."""
    asked = load_config(words.split())
    config = replace(asked, rollout=replace(asked.rollout, **chosen_for_the_machine))
    folder = RunFolder.of(config)
    with pytest.raises(KeyboardInterrupt), running(folder, config, RunInfo(), asked):
        folder.metrics_file.write_text('{"step": 1}\n')
        raise KeyboardInterrupt
    return config


@pytest.mark.parametrize(
    ("first", "again"),
    [
        ("model.path=m learner.lora_rank=4 learner.lr=1e-6 checkpoint.keep=10", "learner.lora_rank=4"),
        ("recipe=single_stream rollout.temperature=0.8", ""),
        ("method=grpo rollout.group_size=4 loss.objective=sapo loss.denominator=tokens", "method=grpo"),
        ("reward=custom reward.function=a:b reward.args.x.y=[1] data.prefill=${a}", "reward.function=a:b"),
        ("recipe=quickstart data.train={path:a,name:b} method=spo", "mine.yaml"),
    ],
)
def test_what_the_command_leaves_out_is_kept(first, again):
    Path("mine.yaml").write_text("seed: 0")
    config = begun(f"{first} run.dir=run")
    assert command_config([*again.split(), "run.dir=run"]) == config == command_config(["run"])


def test_what_belongs_to_one_start_is_not_kept():
    begun("run.dir=run run.allow_changes=true cluster.address=head:6379 learner.workers=2", workers=8)
    config = run_config(["run.dir=run"])
    assert (config.run.allow_changes, config.cluster.address, config.rollout.workers) == (False, None, None)
    assert config.learner.workers == 2


@pytest.mark.parametrize(
    ("word", "named"),
    [("method=pepo", "credit.name"), ("recipe=paper", "rollout.top_p"), ("seed=0", "seed was 3")],
)
def test_what_the_command_does_say_is_a_change(word, named):
    begun("method=grpo seed=3 run.dir=run")
    with pytest.raises(UserError, match=named):
        check_resumable(RunFolder(Path("run")), run_config([word, "run.dir=run"]))


def test_arguments_go_with_their_function():
    begun("reward=custom reward.function=a.py:b reward.args.x=1 run.dir=run")
    assert run_config(["reward.function=moved/a.py:b", "run.dir=run"]).reward.args == {"x": 1}
    assert run_config(["reward.function=a.py:c", "run.dir=run"]).reward.args == {}


def test_a_key_that_the_folder_lacks_keeps_its_old_meaning_whatever_the_recipe_says():
    begun("recipe=general run.dir=run")
    file = Path("run/config.yaml")
    file.write_text(file.read_text().replace("  top_p: 1.0\n", ""))
    assert run_config(["recipe=general", "run.dir=run"]).rollout.top_p == 0.6


def test_a_default_folder_of_the_first_edition_is_found_even_with_another_secret():
    shutil.copytree(OLD, ".", dirs_exist_ok=True)
    [old] = Path("runs").iterdir()
    for extra in ([], ["reward.args.api_key=another-one"]):
        config = command_config(["settings.yaml", *extra])
        assert (Path(config.run.dir), config.edition, config.recipe) == (old, 1, "quickstart")
    Path("settings.yaml").write_text(Path("settings.yaml").read_text().replace("None", "'None'"))
    for extra in (["recipe=general"], ["seed=1"], ["run.dir=new"]):
        config = command_config(["settings.yaml", *extra])
        assert (RunFolder.of(config).path != old, config.edition, config.recipe) == (True, 2, "general")


def test_a_new_quickstart_run_is_not_taken_for_an_old_one():
    begun("recipe=quickstart model.path=m")
    assert run_folder(["model.path=m"]).path.name.startswith("general-")


def test_every_run_of_an_old_sweep_follows_the_first_edition():
    shutil.copytree(next((OLD / "runs").iterdir()), "all/seed-0")
    for words, expected in (("seed=0,1", 1), ("seed=1,2", 1), ("method=grpo,pepo", 2)):
        config = run_config(expand(["model.path=model", words, "run.dir=all"]).cells[-1].words)
        assert (config.edition, config.recipe) == (expected, "quickstart" if expected == 1 else "general")
