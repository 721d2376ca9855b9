import pytest
from huggingface_hub import constants

from pepo_launch.cli import main
from pepo_rl.data import hub as client
from tests.data.mock_hub import TOKEN, serving
from tests.folders import score_lines

WORDS = ["model.path=org/tiny", "data.train=org/sums", "data.eval=org/sums:test", "rollout.max_new_tokens=2"]


@pytest.fixture
def hub(workshop, tmp_path, monkeypatch):
    model = {path.name: path.read_bytes() for path in (workshop / "model").iterdir()}
    data = {"train.jsonl": (workshop / "sums.jsonl").read_bytes(), "test.csv": b"question,answer\nQ,1\n"}
    with serving(tmp_path, monkeypatch) as server:
        for name, gated in (("org", False), ("gated", True)):
            server.publish(f"models/{name}/tiny", model | {"onnx/model.safetensors": b"unused"}, gated=gated)
            server.publish(f"datasets/{name}/sums", data, gated=gated)
        yield server


def test_after_a_fetch_training_starts_however_the_network_is_missing(
    hub, tiny_run, train, tmp_path, monkeypatch
):
    assert main(["fetch", *tiny_run(tmp_path / "run", *WORDS)]) == 0
    assert not (tmp_path / "run").exists() and not any("onnx" in path for path in hub.asked)
    # One try for each of three sources and never a second, and only one wait.
    for fault, most in (("hangs up", 3), ("proxy refuses", 3), ("silent", 1), ("offline", 0)):
        hub.fault, hub.asked = fault, []
        monkeypatch.setattr(client, "_silent", {})
        monkeypatch.setattr(client, "_PATIENCE", 0.2 if fault == "silent" else 60)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
        assert len(score_lines(train(*WORDS))) == 2
        assert len(hub.asked) <= most


def test_what_was_not_fetched_whole_is_named_with_the_remedy(hub, train, tmp_path, capsys):
    assert main(["plan", *WORDS]) == 0  # which gets the model's small files alone
    hub.fault = "hangs up"
    for words in (WORDS, ["data.train=gated/sums"]):
        train(*words, status=2)
        assert "run `pepo fetch`" in capsys.readouterr().err
    assert main(["fetch", *WORDS]) == 2


@pytest.mark.parametrize("key", ["model.path=gated/tiny", "data.eval=gated/sums:test"])
def test_a_gate_is_named_before_anything_starts_and_a_token_opens_it(hub, train, monkeypatch, capsys, key):
    assert main(["fetch", *WORDS, key]) == 2
    assert not any(path.endswith(".safetensors") for path in hub.asked)
    assert not train(*WORDS, key, status=2).path.exists()
    messages = [line for line in capsys.readouterr().err.splitlines() if line.startswith("pepo:")]
    assert len(messages) == 2
    assert all(
        "is gated" in line and "HF_TOKEN" in line and key.partition("=")[0] in line for line in messages
    )
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert main(["fetch", *WORDS, key]) == 0


def test_a_token_that_the_http_library_quotes_in_an_error_is_not_shown(hub, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\v{TOKEN}")
    assert main(["fetch", *WORDS]) == 2
    said = capsys.readouterr().err
    assert "***" in said and TOKEN not in said
