"""What a release has promised. Names may be added here, but none may be changed or taken away."""

import csv
import inspect
import json
import shutil
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path

import pytest

import pepo_launch
import pepo_rl
from pepo_launch.api import Run
from pepo_launch.cli import COMMANDS, main
from pepo_launch.settings.compose import load_config
from pepo_launch.settings.config_files import GROUPS, options
from pepo_launch.settings.overrides import KEYS
from pepo_rl.analysis import curves, difficulty, heat_map, intervention, position
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.rollouts import SCHEMA, read_rollouts
from tests.reference import (
    assert_matches_plain_torch,
    load,
    relative_error,
    sampling_error,
    saved_rows,
    saved_tensors,
)

HERE = Path(__file__).parent / "promises"
PROMISED = json.loads((HERE / "names.json").read_text())


def test_the_python_interface():
    assert pepo_launch.__all__ == ["train"] and list(inspect.signature(pepo_launch.train).parameters) == [
        "settings"
    ]
    assert [field.name for field in fields(Run)] == ["dir", "model", "metrics"]
    assert sorted(pepo_rl.__all__) == sorted(PROMISED["functions"] | PROMISED["records"])
    for name, promised in PROMISED["functions"].items():
        signature = inspect.signature(getattr(pepo_rl, name))
        bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
        assert str(inspect.Signature(bare)) == promised
    for name, promised in PROMISED["records"].items():
        assert [field.name for field in fields(getattr(pepo_rl, name))] == promised.split()


@pytest.mark.parametrize("command", sorted(COMMANDS | PROMISED["commands"]))
def test_commands_and_flags(command, capsys):
    try:
        status = main([command, "--help"])
    except SystemExit as ending:
        status = ending.code
    words = set(capsys.readouterr().out.translate(str.maketrans("[]{},|`.:;=", " " * 11)).split())
    promised = set(PROMISED["commands"][command].split())
    assert status == 0 and promised <= words
    assert {word for word in words if word.startswith("--")} - {"--help"} <= promised


def test_the_modules_that_users_copies_of_train_sbatch_run():
    assert all(map(find_spec, ("pepo_launch.slurm_job", "pepo_launch.ray_nodes")))


def test_keys_and_options():
    assert sorted(KEYS) == PROMISED["keys"]
    assert {group: " ".join(options(group)) for group in (*GROUPS, "sweep")} == PROMISED["options"]


@pytest.mark.parametrize("words", PROMISED["folders"])
def test_the_same_command_finds_the_same_folder(words):
    """Or an upgrade would start a run afresh, where it should resume."""
    assert str(RunFolder.of(load_config(words.split())).path) == PROMISED["folders"][words]


def test_what_a_run_writes(train):
    run = train("data.eval=auto")
    sample = json.loads((run.samples(0) / "holdout.jsonl").read_text().splitlines()[0])
    written = {
        "metrics": run.metrics()[0],
        "run.json": run.facts(),
        "scores": run.scores()[0],
        "samples": sample,
    }
    assert {name: set(record) for name, record in written.items()} == {
        name: set(PROMISED[name].split()) for name in written
    }
    assert PROMISED["rollout_columns"].split() == SCHEMA.names


def test_the_columns_of_each_analysis():
    rows = {
        "position": position.Stretch,
        "difficulty": difficulty.Slice,
        "heatmap": heat_map.Token,
        "intervention": intervention.Point,
        "curves": curves.Point,
    }
    columns = {name: " ".join(field.name for field in fields(row)) for name, row in rows.items()}
    assert columns == PROMISED["analyses"]


def trained_by(line):
    """The words of that line of command.txt, without `pepo`."""
    return Path("command.txt").read_text().splitlines()[line].split()[1:]


def assert_holds(ours, promised):
    """Ours may have more fields."""
    if isinstance(promised, dict):
        for key, value in promised.items():
            assert_holds(ours[key], value)
    elif isinstance(promised, list):
        for one, value in zip(ours, promised, strict=True):
            assert_holds(one, value)
    else:
        assert ours == (pytest.approx(promised) if isinstance(promised, float) else promised)


class TestFormat1:
    """The folders were written once, by the first release, with the commands in command.txt."""

    @pytest.fixture
    def run(self, tmp_path, monkeypatch):
        monkeypatch.chdir(shutil.copytree(HERE / "format_1", tmp_path / "copy"))
        return RunFolder(Path("run"))

    def test_it_opens(self, run):
        assert run.facts()["format"] == 1 and [line["step"] for line in run.metrics()] == [1, 2]
        assert [score["step"] for score in run.scores()] == [0, 2]
        assert len(read_rollouts(run.rollouts_file(2))) == 8
        assert main(["replay", "run", "--step", "1", "credit=uniform"]) == 0

    def test_it_reports(self, run, capsys):
        assert main(["report", "run", "--format", "json"]) == 0
        [row] = json.loads(capsys.readouterr().out)["rows"]
        assert "holdout" in json.dumps(row)
        assert main(["report", "run", "--format", "html"]) == 0
        page = Path("run/report.html").read_text()
        assert all(f'"{saved.rollout.problem_id}"' in page for saved in read_rollouts(run.rollouts_file(2)))

    def test_its_evaluation_reports(self, run, capsys):
        assert main(["report", "evaluation", "--format", "csv"]) == 0
        [score] = RunFolder(Path("evaluation")).scores()
        assert score == run.scores()[-1] and score["accuracy"] > 0
        [row] = csv.DictReader(capsys.readouterr().out.splitlines())
        assert (row["method"], float(row["holdout_mean"])) == (
            "pespo",
            pytest.approx(100 * score["accuracy"]),
        )

    @pytest.mark.parametrize("form", ["json", "csv"])
    def test_a_report_for_programs_keeps_its_fields_and_values(self, run, capsys, form):
        read = json.loads if form == "json" else lambda text: list(csv.DictReader(text.splitlines()))
        assert main(["report", "run", "lora", "--baseline", "learner.lora_rank=0", "--format", form]) == 0
        assert_holds(read(capsys.readouterr().out), read(Path(f"report.{form}").read_text()))

    @pytest.mark.parametrize("words", PROMISED["printed"])
    def test_the_fields_of_printed_json(self, run, capsys, words):
        assert main(words.split()) == 0
        assert " ".join(json.loads(capsys.readouterr().out.splitlines()[0])) == PROMISED["printed"][words]

    def test_it_exports(self, run):
        assert main(["export", "run/checkpoints/step-000002", "out"]) == 0
        exported, saved = load("out").state_dict(), saved_tensors(run.checkpoints / "step-000002", "weights")
        assert all(exported[name].equal(saved[name]) for name in saved)

    def test_it_resumes_and_ends_where_plain_adamw_does(self, run, capsys):
        before = run.metrics()
        assert main([*trained_by(0), "run.steps=3"]) == 0
        assert "Resuming after step 2" in capsys.readouterr().err
        assert run.metrics()[:2] == before and len(run.metrics()) == 3
        assert_matches_plain_torch(run)

    def test_its_lora_checkpoint_exports_and_resumes_with_its_adapters_and_moments(self, run):
        run, merged = RunFolder(Path("lora")), load("lora/model")
        assert relative_error(merged.state_dict(), load("model").state_dict()) > 1e-3
        assert main(["export", "lora/checkpoints/step-000002", "out"]) == 0
        assert relative_error(load("out").state_dict(), merged.state_dict()) < 1e-6

        def moments(step):
            folder = run.checkpoints / f"step-{step:06d}"
            return saved_tensors(folder, "exp_avg"), saved_tensors(folder, "exp_avg_sq")

        old_means, old_squares = moments(2)
        assert main([*trained_by(2), "run.steps=3"]) == 0
        assert sampling_error(merged, saved_rows(run, 3), temperature=0.7).max() < 1e-4
        means, squares = moments(3)
        gradients = {name: (means[name] - 0.9 * old_means[name]) / 0.1 for name in means}
        expected = {name: 0.999 * old_squares[name] + 0.001 * gradients[name] ** 2 for name in means}
        assert relative_error(squares, expected) < 1e-4
