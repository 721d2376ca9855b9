"""The two promises of CONTRIBUTING.md.

names.json is what users' programs may rely on. A name leaves it only with an upgrade step in CHANGELOG.md.
The folders beside it were written by releases, and never change.
"""

import csv
import inspect
import json
import shutil
from dataclasses import fields
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from safetensors.torch import load_file

import pepo_launch
import pepo_rl
from pepo_launch.api import Run
from pepo_launch.cli import COMMANDS, main
from pepo_launch.settings.compose import load_config
from pepo_launch.settings.config_files import GROUPS, options
from pepo_rl.config.schema import KEYS, OPEN_KEYS
from pepo_rl.reports.analyses import curves, difficulty, heat_map, intervention, position
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.rollouts import SCHEMA, read_rollouts
from tests.folders import run_json, score_lines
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


def test_keys_and_options():
    assert sorted(KEYS.keys() - OPEN_KEYS) == PROMISED["keys"]
    assert {group: " ".join(sorted(options(group))) for group in (*GROUPS, "sweep")} == PROMISED["options"]


@pytest.mark.parametrize("words", PROMISED["folders"])
def test_the_same_command_finds_the_same_folder(words):
    """Or an upgrade would start a run afresh, where it should resume."""
    assert str(RunFolder.of(load_config(words.split())).path) == PROMISED["folders"][words]


def test_what_a_run_writes(train):
    run = train("data.eval=auto")
    sample = json.loads((run.samples(0) / "holdout.jsonl").read_text().splitlines()[0])
    written = {
        "metrics": run.metrics()[0],
        "run.json": run_json(run),
        "scores": score_lines(run)[0],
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
        assert run_json(run)["format"] == 1 and [line["step"] for line in run.metrics()] == [1, 2]
        assert [score["step"] for score in score_lines(run)] == [0, 2]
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
        [score] = score_lines(RunFolder(Path("evaluation")))
        assert score == score_lines(run)[-1] and score["accuracy"] > 0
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


class TestEdition1:
    """57d2edc wrote runs/ with `pepo train settings.yaml`, and went_on/ when it was then given run.steps=4.

    The run has turns and LoRA. It names no recipe and no folder, and holds a secret, an ambiguous text, rows
    that are now left out, and scores whose successes are now others.
    """

    @pytest.fixture
    def run(self, tmp_path, monkeypatch):
        monkeypatch.chdir(shutil.copytree(HERE / "edition_1", tmp_path / "copy"))
        [path] = Path("runs").iterdir()
        return RunFolder(path)

    def test_its_own_command_goes_on_as_that_release_did_over_two_resumes(self, run):
        for steps in (3, 4):
            assert main(["train", "settings.yaml", f"run.steps={steps}"]) == 0
            ours = saved_rows(run, steps)
            theirs = pq.read_table(Path("went_on", run.rollouts_file(steps).name)).to_pylist()
            assert any(not all(row["sampled"]) for row in theirs)
            for one, other in zip(ours, theirs, strict=True):
                for column in ("problem_id", "prompt_ids", "response_ids", "sampled", "score"):
                    assert one[column] == other[column]
                assert_allclose(one["token_advantages"], other["token_advantages"], atol=1e-5)
        ours, theirs = (
            load_file(path / "adapter_model.safetensors") for path in (run.adapter, Path("went_on"))
        )
        assert relative_error(ours, theirs) < 1e-4
        assert list(Path("runs").iterdir()) == [run.path] and run_json(run)["changes"] == []
        assert "not-a-real-key" not in run.config_file.read_text()

    def test_it_opens_and_its_secret_is_not_shown(self, run, capsys):
        for words in (
            "report RUN --format html",
            "report RUN --format json",
            "train RUN --cfg job",
            "replay RUN --step 1 credit=uniform",
            "export RUN out",
            "eval RUN run.dir=scored",
        ):
            assert main(words.replace("RUN", str(run.path)).split()) == 0
        written = [run.path / "report.html", Path("scored/config.yaml"), Path("scored/run.json")]
        assert "not-a-real-key" not in "".join([*capsys.readouterr(), *map(Path.read_text, written)])

    def test_it_does_not_start_again_without_its_checkpoints(self, run, capsys):
        shutil.rmtree(run.checkpoints)
        assert main(["train", "settings.yaml", "run.steps=3"]) == 2
        assert "saved a checkpoint, but there is none" in capsys.readouterr().err and len(run.metrics()) == 2
