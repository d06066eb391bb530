"""A stand-in for the Hub on loopback, which serves folders, takes uploads and fails on request."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

DROP, TOKEN = "drop", "stand-in"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.requests = {}, {}, []
        self.private, self.large = set(), {}
        self.fault = lambda method, path: None
        """Gives a status, or DROP to cut a download short."""

    def publish(self, repo, folder):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        return self.commit(repo, {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})

    def files(self, repo):
        return self.commits[self.main[repo]]

    def commit(self, repo, files):
        self.main[repo] = commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        hub.requests.append((self.command, path))
        if isinstance(fault := hub.fault(self.command, path), int):
            return self.answer(fault)
        if (repo := path.removeprefix("/api/models/")) in hub.main:
            names = [{"rfilename": name} for name in hub.files(repo)]
            return self.json(id=repo, sha=hub.main[repo], private=repo in hub.private, siblings=names)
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

    def do_POST(self):
        """Weights go through Git LFS, as they do on the Hub."""
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers["Content-Length"]))
        hub.requests.append((self.command, path))
        if isinstance(fault := hub.fault(self.command, path), int):
            return self.answer(fault)
        if self.command == "PUT":
            hub.large[hashlib.sha256(body).hexdigest()] = body
            return self.answer(200)
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401)
        if found := re.fullmatch("/api/models/(.*)/commit/main", path):
            return self.commit(found[1], map(json.loads, body.splitlines()))
        given = json.loads(body)
        if path == "/api/repos/create":
            repo = f"{given['organization']}/{given['name']}"
            if not (exists := repo in hub.main):
                hub.commit(repo, {".gitattributes": b""})
                hub.private |= (
                    {repo} if given.get("private") or given.get("visibility") == "private" else set()
                )
            return self.json(409 if exists else 200, url=f"{hub.url}/{repo}")
        if path.endswith("/preupload/main"):
            large = (".gguf", ".safetensors")
            modes = {
                each["path"]: "lfs" if each["path"].endswith(large) else "regular" for each in given["files"]
            }
            return self.json(files=[dict(path=n, uploadMode=m, shouldIgnore=False) for n, m in modes.items()])
        if path.endswith("/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.url}/large"}}}
            return self.json(objects=[each | upload for each in given["objects"]])
        return self.json(200 if path == "/api/validate-yaml" else 404)

    do_PUT = do_POST

    def commit(self, repo, lines):
        hub, files = self.server, dict(self.server.files(repo))
        for key, value in (line.values() for line in lines):
            if key == "deletedFile":
                del files[value["path"]]
            elif key != "header":
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if key == "file" else hub.large[value["oid"]]
                )
        commit = hub.commit(repo, files)
        self.json(commitUrl=f"{hub.url}/{repo}/commit/{commit}", commitOid=commit)

    def json(self, status=200, **content):
        self.answer(status, json.dumps(content).encode())

    def answer(self, status, body=b"", commit=None, error=None, cut=False):
        self.send_response(status)
        headers = {"X-Repo-Commit": commit, "X-Error-Code": error, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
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
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("QUANTSWEEP_CACHE", str(folder / "cache"))
        yield hub
        hub.shutdown()
