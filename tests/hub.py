"""A stand-in for the Hub on loopback, which serves folders and fails on request."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

DROP = "drop"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.requests = {}, {}, []
        self.fault = lambda method, path: None
        """Gives a status, or DROP to cut a download short."""

    def publish(self, repo, folder):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.main[repo] = commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        hub.requests.append((self.command, path))
        if isinstance(fault := hub.fault(self.command, path), int):
            return self.answer(fault)
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(resolve|tree|revision)/([^/]+)/?(.*)", path)
        if not found or found[1] not in hub.main:
            return self.answer(404, error="RepoNotFound")
        repo, action, revision, name = found.groups()
        commit = hub.main[repo] if revision == "main" else revision
        if (files := hub.commits.get(commit)) is None:
            return self.answer(404, error="RevisionNotFound")
        if action == "resolve" and name not in files:
            return self.answer(404, error="EntryNotFound")
        tree = [
            dict(type="file", path=n, size=len(b), oid=hashlib.sha1(b).hexdigest()) for n, b in files.items()
        ]
        about = json.dumps(tree if action == "tree" else {"id": repo, "sha": commit}).encode()
        return self.answer(200, files[name] if action == "resolve" else about, commit, cut=fault == DROP)

    do_HEAD = do_GET

    def answer(self, status, body=b"", commit=None, error=None, cut=False):
        self.send_response(status)
        headers = {"X-Repo-Commit": commit, "X-Error-Code": error, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(monkeypatch, folder):
    """Points this process's Hub client at a new stand-in, with empty caches."""
    from huggingface_hub import constants, hf_api

    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("QUANTSWEEP_CACHE", str(folder / "cache"))
        yield hub
        hub.shutdown()
