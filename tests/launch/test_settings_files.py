"""Settings from a file, from a run's folder and through Hydra's flags."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from pepo_launch.cli import main
from pepo_launch.settings.command_line import CommandLine
from pepo_launch.settings.compose import load_config
from pepo_launch.sweeps.cells import expand
from pepo_rl.runs.folder import RunFolder
from tests.folders import run_json, score_lines


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def settings(line):
    return load_config(CommandLine(line.split()).words())


@pytest.mark.parametrize(
    ("text", "typed", "words"),
    [
        (
            "recipe: single_gpu\nmethod: pespo\nlearner: {lr: 1e-6}",
            "",
            "recipe=single_gpu method=pespo learner.lr=1e-6",
        ),
        ("recipe: paper\nlearner.lr: 1e-6", "recipe=single_gpu", "recipe=single_gpu learner.lr=1e-6"),
        ("method: grpo\nrollout: {group_size: 4}", "method=pepo_all", "method=pepo_all rollout.group_size=4"),
        ("recipe: single_stream", "method=spo seed=1", "recipe=single_stream method=spo seed=1"),
        (
            "credit: {function: 'a:b', args: {x: {y: [1]}}}",
            "",
            "credit=custom credit.function=a:b credit.args.x.y=[1]",
        ),
        ("credit: {name: custom, function: 'a:b'}", "credit=uniform", "credit=uniform"),
        ("loss: {function: 'a:b', args: {x: 1}}", "loss.objective=sapo", "loss.objective=sapo"),
        ("reward:\n  function: [a:b, math]\ndata:", "", "reward.function=[a:b,math]"),
        ("data: {train: {path: a/b, split: x}}", "", "data.train={path:a/b,split:x}"),
        ("rollout: {stop: </a>}", "", "rollout.stop=[</a>]"),
        (
            "rollout: {entropy_temperature: '${rollout.temperature}'}",
            "rollout.temperature=1.5",
            "rollout.temperature=1.5 rollout.entropy_temperature=1.5",
        ),
        ("defaults: [config, {override /recipe: paper}, _self_]\nseed: 2", "", "recipe=paper seed=2"),
    ],
)
def test_a_file_means_what_its_words_do(text, typed, words):
    write("mine.yaml", text)
    assert settings(f"mine.yaml {typed}") == load_config(words.split())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(encoding):
    Path("mine.yaml").write_text("data:\r\n  instruction: 'Sé bref, \\boxed{}'\r\n", encoding)
    assert settings("mine.yaml").data.instruction == "Sé bref, \\boxed{}"


def test_hydras_flags(capsys):
    write("conf/recipe/lab.yaml", "# @package _global_\ndefaults: [paper, _self_]\nrecipe: lab\nseed: 7")
    write("conf/experiment/hot.yaml", "# @package _global_\nrollout: {temperature: 1.5}")
    write("conf/base.yaml", "learner: {lr: 0.5}")
    write("conf/config.yaml", "defaults: [base, {recipe: lab}]\nrun: {steps: 3}")
    lab = replace(load_config(["recipe=paper", "seed=7"]), recipe="lab")
    assert settings("--config-dir conf recipe=lab") == lab
    assert settings("--config-dir=conf +experiment=hot").rollout.temperature == 1.5
    lab.learner.lr, lab.run.steps = 0.5, 3
    for flags in ("--config-path conf --config-name config", "-cd conf -cn config", "conf/config.yaml"):
        assert settings(flags) == lab
    write("conf/first.yaml", "defaults: [_self_, base]\nlearner: {lr: 0.25}")
    assert settings("conf/first.yaml").learner.lr == 0.5
    words = [
        "conf/config.yaml",
        "data.instruction=${price}",
        "loss.objective=sapo",
        "loss.denominator=tokens",
    ]
    assert main(["train", *words, "--cfg", "job"]) == 0
    write("elsewhere/printed.yaml", capsys.readouterr().out)
    assert settings("elsewhere/printed.yaml") == settings(" ".join(words))
    cells = expand(["--config-dir", "conf", "recipe=lab,paper", "+experiment=hot"]).cells
    assert [(c.seed, c.rollout.temperature) for c in (load_config(cell.words) for cell in cells)] == [
        (7, 1.5),
        (0, 1.5),
    ]


def test_a_sweep_holds_a_built_in_method_beside_a_custom_one():
    write(
        "mine.yaml",
        "seed: 0,1\ncredit: {function: 'a:b'}\nhydra: {sweeper: {params: {credit.args.x: '1,2'}}}",
    )
    sweep = expand(["mine.yaml", "credit=proximal,custom", "seed=1"])
    write("mine.yaml", "seed: 5")
    configs = {cell.name: load_config(cell.words) for cell in sweep.cells}
    assert {name: (c.seed, c.credit.function, c.credit.args) for name, c in configs.items()} == {
        "credit-proximal_seed-1": (1, None, {}),
        "credit-custom_credit.args.x-1_seed-1": (1, "a:b", {"x": 1}),
        "credit-custom_credit.args.x-2_seed-1": (1, "a:b", {"x": 2}),
    }
    folders = set()
    for rate in (1, 2):
        write("mine.yaml", f"learner: {{lr: {rate}}}")
        folders.add(expand(["mine.yaml", "seed=0,1"]).folder)
    assert len(folders) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "no such file"),
        ("learner: {rl: 1}", "did you mean learner.lr?"),
        ("learner: {lr: fast}", "learner.lr"),
        ("seed: 1\nseed: 2", "seed is set twice"),
        ("seed: [", "line 1"),
        ("- seed", "must hold settings"),
        ("recipe: large", "there is no recipe 'large'"),
        ("seed: !!python/object/apply:os.getpid []", "constructor"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "10,000"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named(capsys, text, cause):
    if text:
        write("mine.yaml", text)
    assert main(["train", "mine.yaml"]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.long
def test_a_run_resumes_from_its_folder_and_its_config_runs_elsewhere(train, workshop, tmp_path, monkeypatch):
    for name in ("sums.jsonl", "rewards.py"):
        shutil.copy(workshop / name, tmp_path)
    words = "data.train=sums.jsonl", "reward.function=rewards.py:parity", "data.eval=auto"
    whole, run = train(*words, "run.steps=2", name="whole"), train(*words)
    assert settings("run method=pespo").rollout.group_size == 1 and settings("run").rollout.workers is None
    shutil.copy(whole.config_file, "colleague.yaml")
    monkeypatch.chdir(tmp_path / "run/logs")
    assert main(["train", str(run.path), "run.steps=2"]) == 0
    assert main(["train", "../../colleague.yaml", "run.dir=copy"]) == 0
    weights = {
        (each.model / "model.safetensors").read_bytes() for each in (whole, run, RunFolder(Path("copy")))
    }
    assert len(weights) == 1
    for command in ("plan", "fetch", "eval"):
        assert main([command, str(run.path)]) == main([command, "../../colleague.yaml"]) == 0
    scores = sorted(score_lines(RunFolder(path))[0]["step"] for path in Path("runs").glob("eval-*"))
    assert scores == [0, 2] and yaml.safe_load(run.config_file.read_text())["run"]["steps"] == 2


@pytest.mark.slow
@pytest.mark.long
def test_another_of_hydras_launchers_runs_each_cell(tiny_run, capsys):
    words = tiny_run("all", "seed=0", "learner.lr=1e-3,-1")
    assert main(["train", "-m", *words, "hydra/launcher=submitit_local"]) == 2
    assert main(["train", "-m", *tiny_run("all", "seed=range(1)"), "hydra/launcher=submitit_local"]) == 0
    assert run_json(RunFolder(Path("all/seed-0")))["status"] == "finished"
    assert list(Path("all").glob(".hydra/.submitit/*"))


def test_every_function_of_a_file_is_found_from_another_folder():
    write("task/r.py", "")
    write("task/mine.yaml", "reward: {function: [r.py:a, r.py:b], success: r.py:b}")
    assert settings("task/mine.yaml").reward.success == "task/r.py:b"


@pytest.mark.parametrize("section", ["reward", "credit", "loss"])
def test_naming_a_function_chooses_custom(section):
    chooser = "loss.objective" if section == "loss" else section
    write("mine.yaml", f"{section}: {{function: 'f.py:a'}}")
    named = f"{section}.function=f.py:a"
    assert settings(named) == settings("mine.yaml") == settings(f"{chooser}=custom {named}")


def test_a_run_is_resumed_and_evaluated_from_another_folder(train, tmp_path, monkeypatch):
    write("r.py", "def a(response, problem): return len(response) % 2\ndef b(response, problem): return 1")
    run = train("reward.function=[r.py:a,r.py:b]", "reward.success=r.py:a", "data.eval=auto")
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    assert main(["eval", str(run.path), "run.dir=scores"]) == 0
    assert run_json(RunFolder(Path("scores")))["evaluation_of"]["changes"] == []
    assert main(["train", str(run.path), "run.steps=2"]) == 0
