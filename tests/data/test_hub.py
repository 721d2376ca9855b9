"""The real hub client, against a server on loopback that holds one dataset."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from pepo_rl.errors import UserError

COMMITS = {"": "a" * 40, "/revision/v1": "b" * 40}
FILES = {"train.csv": "question,answer\nQ,025\n", "test.csv": "question,answer\nR,{commit}\n"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        pages = {}
        for revision, commit in COMMITS.items():
            info = {"id": "org/sums", "sha": commit, "siblings": [{"rfilename": name} for name in FILES]}
            pages[f"/api/datasets/org/sums{revision}"] = commit, json.dumps(info)
            for name, text in FILES.items():
                pages[f"/datasets/org/sums/resolve/{commit}/{name}"] = commit, text.format(commit=commit[0])
        commit, body = pages.get(self.path.partition("?")[0], ("", ""))
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body.encode()).hexdigest())
        self.send_header(*(("X-Repo-Commit", commit) if body else ("X-Error-Code", "RepoNotFound")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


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
