"""As much of the hub's HTTP interface as a download needs, for one model, on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants
from huggingface_hub.hf_api import api

MODEL = "maker/model"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits: dict[str, dict[str, bytes]] = {}  # the last is the head of `main`
        self.is_down = False
        self.requests: list[str] = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, files: dict[str, bytes]) -> None:
        self.commits[f"{len(self.commits) + 1:040x}"] = files


@contextmanager
def fake_hub(cache, monkeypatch):
    """Which the hub's client in this process then talks to."""
    with FakeHub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(api, "endpoint", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: FakeHub

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(f"{self.command} {path}")
        if self.server.is_down:
            return self._reply(403, b"")  # as a proxy does, and unlike 503 it is not retried
        route = path.partition(MODEL)[2].strip("/") or "revision/main"
        kind, revision, *name = route.split("/", 2)
        commit = max(self.server.commits) if revision == "main" else revision
        files = self.server.commits[commit]
        if kind == "resolve":
            if name[0] not in files:
                return self._reply(404, b"", X_Repo_Commit=commit, X_Error_Code="EntryNotFound")
            data = files[name[0]]
            return self._reply(200, data, X_Repo_Commit=commit, ETag=_blob_id(data))
        info = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
        tree = [
            {"type": "file", "path": each, "size": len(data), "oid": _blob_id(data)}
            for each, data in files.items()
        ]
        return self._reply(200, json.dumps(tree if kind == "tree" else info).encode())

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _blob_id(data: bytes) -> str:
    return hashlib.sha1(data).hexdigest()
