"""No secret is stored or shown."""

import subprocess

import pytest

from pepo_launch.cli import main
from pepo_launch.settings.compose import load_config
from pepo_launch.sweeps.cells import expand
from pepo_launch.sweeps.slurm_array import _script
from pepo_rl.runs.folder import RunFolder
from pepo_rl.system.redaction import masked
from tests.folders import run_json
from tests.reference import saved_rows

REWARD = """
def judged(response, problem, api_key, judge, extra):
    assert api_key.startswith("sk-") and judge["url"].startswith("https://me:pw-") and extra.startswith("ex-")
    if sum(response.encode()) % 7 == 0:
        raise ValueError(f"{api_key} was refused by {judge['url']}")
    return float(sum(response.encode()) % 2)
"""


@pytest.mark.parametrize(
    "name",
    [
        "key",
        "api_key",
        "OPENAI_API_KEY",
        "apiKey",
        "hf_token",
        "client_secret",
        "password",
        "headers.Authorization",
    ],
)
def test_a_string_under_such_a_name_is_a_secret(name):
    assert masked(["abc", 0.5, None], f"reward.args.{name}") == ["***", 0.5, None]


@pytest.mark.parametrize(
    "name", ["answer_key", "tokenizer", "keyword", "eos_token", "key_file", "monkey", "author"]
)
def test_other_names_are_settings(name):
    assert masked("abc", f"reward.args.{name}") == "abc"


def test_only_the_secret_parts_of_a_url_go():
    assert (
        masked("https://me:p@ss@host:80/a@b?v=1&api_key=abc") == "https://me:***@host:80/a@b?v=1&api_key=***"
    )
    assert masked("hf://owner/name@main:train") == "hf://owner/name@main:train"


def test_a_run_stores_none_and_is_given_them_again(train, tmp_path, monkeypatch, capsys):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("EXTRA", "ex-SECRET")
    monkeypatch.setenv("COLUMN", "question")
    (reward := tmp_path / "judge.py").write_text(REWARD)

    def secrets(number):
        return [
            f"reward.args.api_key=sk-SECRET{number}",
            f"reward.args.judge.url=https://me:pw-SECRET{number}@host/v1",
        ]

    words = [
        f"reward.function={reward}:judged",
        "reward.args.extra=${oc.env:EXTRA}",
        "data.prompt_column=${oc.env:COLUMN}",
    ]
    words += [
        "log.wandb=project",
        "log.tensorboard=true",
        "reward.max_error_share=1",
        "rollout.max_new_tokens=4",
    ]
    run = train(*words, *secrets(1))
    assert "extra: ${oc.env:EXTRA}" in run.config_file.read_text()
    assert main(["train", str(run.path), "run.steps=2"]) == 2
    assert main(["train", str(run.path), "--cfg", "job", *secrets(2)]) == 0
    assert main(["train", str(run.path), "run.steps=2", *secrets(2)]) == 0
    assert run_json(run)["changes"] == [] and len(run.metrics()) == 2
    monkeypatch.setenv("EXTRA", "ex-SECRET-other")
    assert main(["train", str(run.path), "run.steps=3", *secrets(2)]) == 2
    said = "".join(capsys.readouterr())
    assert "give reward.args.api_key=... again" in said and "reward.args.extra was" in said
    details = [row["detail"] for row in saved_rows(run, 1) if row["status"] == "error"]
    assert details and all("*** was refused by https://me:***@" in detail for detail in details)
    pytest.importorskip("wandb").teardown()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"report.html", "config.yaml"} <= {path.name for path in files} and any(tmp_path.rglob("*.wandb"))
    assert "SECRET" not in said and [path for path in files if b"SECRET" in path.read_bytes()] == []


def test_a_reference_is_stored_for_any_key_and_its_default_is_not(monkeypatch, capsys):
    monkeypatch.setenv("MODEL", "some/model")
    words = ["model.path=${oc.env:MODEL}", "reward=custom", "reward.function=a:b"]
    assert (
        main(
            [
                "train",
                *words,
                "reward.args.token=${oc.env:UNSET,SECRET}",
                "reward.args.copy=${reward.args.token}",
                "--cfg",
                "job",
            ]
        )
        == 0
    )
    printed = capsys.readouterr().out
    assert (
        "path: ${oc.env:MODEL}" in printed and "token: ${oc.env:UNSET}" in printed and "SECRET" not in printed
    )


def test_no_folder_is_named_after_one():
    words = ["reward=custom", "reward.function=a:b"]
    keys = ([], ["reward.args.api_key=one"], ["reward.args.api_key=two"])
    assert len({RunFolder.of(load_config([*words, *key])) for key in keys}) == 1
    assert len({expand([*words, "seed=0,1", *key]).folder for key in keys[1:]}) == 1
    cells = expand([*words, "reward.args.api_key=SECRET1,SECRET2"]).cells
    assert [cell.name for cell in cells] == ["reward.args.api_key-1", "reward.args.api_key-2"]


def test_a_slurm_script_takes_them_from_its_environment(monkeypatch):
    monkeypatch.setenv("PEPO_SECRET_0", "")
    [cell] = expand(["seed=range(1)", "reward.args={api_key:'SECRET $x'}"]).cells
    lines = _script([cell])
    assert "SECRET $x" not in "".join(lines)
    start = "\n".join([*lines[: lines.index("esac") + 1], 'printf "%s\\n" "$@"'])
    assert subprocess.check_output(["bash", "-c", start], text=True).splitlines() == cell.words
