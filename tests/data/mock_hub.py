"""As much of the hub as its real client needs, on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

from pepo_rl.data import hub

TOKEN = "hf_madeUpForTheMockHub"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        server.asked.append(path)
        if server.fault == "silent":
            server.closing.wait()
        if server.fault in ("silent", "hangs up"):
            return
        commit, body = server.pages.get(path, ("", b""))
        status, header = (200, ("X-Repo-Commit", commit)) if body else (404, ("X-Error-Code", "RepoNotFound"))
        if path in server.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, header, body = 401, ("X-Error-Code", "GatedRepo"), b""
        if server.busy:
            status, header, body = server.busy.pop(), ("X-Error-Message", "busy"), b""
        if server.fault == "proxy refuses":
            status, header, body = 503, ("X-Error-Message", "no route"), b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header(*header)
        if status == 429 and server.back_off:
            self.send_header(*server.back_off)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.asked, self.pages, self.gated, self.fault, self.closing = [], {}, set(), None, threading.Event()
        self.busy = []  # the statuses of the next answers
        self.back_off = None  # the header that comes with a 429

    def publish(self, name, files, revision="main", gated=False):
        """`name` starts with models/ or datasets/."""
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        info = {
            "id": name.partition("/")[2],
            "sha": commit,
            "siblings": [{"rfilename": file} for file in files],
        }
        tree = [
            {"type": "file", "path": file, "size": len(body), "oid": commit} for file, body in files.items()
        ]
        api = {f"/revision/{revision}": info, f"/tree/{commit}": tree} | (
            {"": info} if revision == "main" else {}
        )
        self.pages |= {f"/api/{name}{end}": (commit, json.dumps(page).encode()) for end, page in api.items()}
        for file, body in files.items():
            self.pages[path := f"/{name.removeprefix('models/')}/resolve/{commit}/{file}"] = commit, body
            self.gated |= {path} if gated else set()


@contextmanager
def serving(folder, monkeypatch):
    with Hub() as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder / "cache"),
            "HF_ASSETS_CACHE": str(folder / "assets"),
            "HF_TOKEN_PATH": str(folder / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(hub, "_silent", {})
        monkeypatch.setattr(hub, "_RETRY_SECONDS", (0, 0, 0))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
