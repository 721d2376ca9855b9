import time
from email.utils import formatdate

import pytest
from huggingface_hub import constants

from pepo_rl.data.hub import download_model
from pepo_rl.errors import UserError
from tests.data.mock_hub import serving


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as server:
        for revision, commit in (("main", "a"), ("v1", "b")):
            files = {
                "train.csv": b"question,answer\nQ,025\n",
                "test.csv": f"question,answer\nR,{commit}\n".encode(),
            }
            server.publish("datasets/org/sums", files, revision)
        yield server


def test_a_dataset_downloads_by_split_and_revision_and_then_opens_offline(hub, load, monkeypatch):
    def golds():
        corpus = load("org/sums", eval="org/sums@v1:test")
        return corpus.train[0].problem.answer, corpus.evals["sums"][0].problem.answer

    assert golds() == ("025", "b")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    assert golds() == ("025", "b")
    with pytest.raises(UserError, match=r"test\.csv is not in the cache"):
        load("org/sums:test")
    assert hub.asked == []


def test_a_missing_file_never_reaches_the_hub_and_a_missing_dataset_is_named(hub, load):
    with pytest.raises(UserError, match=r"no such file or folder$"):
        load("org/sums", eval="org/test.jsonl")
    assert hub.asked == []
    with pytest.raises(UserError, match="no such file or folder, and the hub has no dataset of that name"):
        load("org/absent")


def test_on_a_cold_cache_a_busy_hub_is_asked_again(hub, load):
    hub.publish("models/org/tiny", {"config.json": b"{}"})
    hub.busy = [503, 429]
    assert (download_model("org/tiny", ["*.json"]) / "config.json").is_file()
    hub.busy = [500] * 4
    with pytest.raises(UserError, match="the hub did not serve it"):
        load("org/sums")
    hub.busy = [503, 429]
    assert len(load("org/sums").train) == 1 and not hub.busy


def test_a_hub_that_names_its_wait_is_given_it(hub, load, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    later = formatdate(time.time() + 200, usegmt=True)
    for header in (("Retry-After", later), ("Retry-After", "200"), ("RateLimit", '"api";r=0;t=200')):
        hub.busy, hub.back_off = [429], header
        hub.publish(name := f"datasets/org/set{len(waits)}", {"train.csv": b"question,answer\nQ,1\n"})
        assert len(load(name.removeprefix("datasets/")).train) == 1
    assert waits == pytest.approx([200] * 3, abs=60)
    hub.busy, hub.back_off = [429], ("Retry-After", "86400")
    with pytest.raises(UserError, match="tried again in 86,400 s"):
        load("org/sums")
