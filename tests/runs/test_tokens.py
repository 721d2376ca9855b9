import sys

import pytest

from pepo_rl.system.redaction import redacted
from tests.folders import run_json

TOKENS = {"HF_TOKEN": "hf_" + "h" * 34, "WANDB_API_KEY": "c0ffee" * 6 + "c0de", "RAY_AUTH_TOKEN": "ab12" * 16}
CARELESS = f"""
import os

def tokens():
    return " ".join(os.environ[name] for name in {list(TOKENS)})

def reward(response, problem):
    if problem.answer == "0":
        raise ConnectionError("refused " + tokens())
    return float(sum(response.encode()) % 2)

def credit(*args, **kwargs):
    raise ConnectionError("refused " + tokens())
"""


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / "wandb-home") for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in (
        TOKENS | folders | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    ).items():
        monkeypatch.setenv(name, value)
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def test_no_token_reaches_the_run_folder_or_the_terminal(train, tmp_path, capfd):
    (tmp_path / "careless.py").write_text(CARELESS)
    (tmp_path / "zero.csv").write_text("question,answer\nWhat is nothing?,0\nWhat is one?,1\n")
    run = train(
        f"reward.function={tmp_path / 'careless.py'}:reward",
        "reward.max_error_share=1",
        f"data.eval={tmp_path / 'zero.csv'}",
        "credit=custom",
        f"credit.function={tmp_path / 'careless.py'}:credit",
        "credit.args.key=${oc.env:HF_TOKEN}",
        "rollout.max_new_tokens=2",
        "log.wandb=tests",
        status=2,
    )
    said = "".join(capfd.readouterr())
    for text in (said, run_json(run)["error"], (run.samples(0) / "zero.jsonl").read_text()):
        assert "refused *** *** ***" in text
    assert run.settings()["credit"]["args"] == {"key": "***"} and list(run.path.rglob("*.wandb"))
    for content in [said.encode(), *(path.read_bytes() for path in run.path.rglob("*") if path.is_file())]:
        assert not any(token.encode() in content for token in TOKENS.values())


def test_a_token_from_a_login_or_one_that_has_left_the_environment_is_hidden(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("hf_fromALogin\n")
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("HF_TOKEN", "none")
    assert redacted({"a": ["none hf_fromALogin", 3]}) == {"a": ["none ***", 3]}
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    assert redacted(TOKENS["RAY_AUTH_TOKEN"]) == "***"
