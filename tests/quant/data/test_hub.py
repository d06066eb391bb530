"""Datasets from a stand-in for the Hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from quant.config import DatasetConfig
from quant.data import load_data, revisions
from quant.errors import InputError

OLD, NEW, UNSEEN = "a" * 40, "b" * 40, "c" * 40
REFS = {"v1": OLD, "main": NEW, OLD: OLD, NEW: NEW}
TEXTS = {OLD: "the old text", NEW: "the new text"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(self.path.partition("?")[0])
        if fault := next(self.server.faults, None):
            return self.answer(fault)
        action, revision, name = re.fullmatch(r".*?/lab/notes(?:/([\w-]+)/([^/]+)/?(.*))?", path).groups()
        if (commit := REFS.get(revision or "main")) is None:
            return self.answer(404, error="RevisionNotFound")
        files = {"README.md": b"# Notes\n", "test.jsonl": json.dumps({"text": TEXTS[commit]}).encode()}
        if name and name not in files:
            return self.answer(404, error="EntryNotFound", commit=commit)
        tree = [dict(type="file", path=n, size=len(b), oid=commit) for n, b in files.items()]
        about = tree if action in ("tree", "paths-info") else {"id": "lab/notes", "sha": commit}
        return self.answer(200, files[name] if action == "resolve" else json.dumps(about).encode(), commit)

    do_HEAD = do_POST = do_GET

    def answer(self, status, body=b"", commit=None, error=None):
        self.send_response(status)
        headers = {"X-Repo-Commit": commit, "X-Error-Code": error, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from datasets import config
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, server.faults = f"http://127.0.0.1:{server.server_port}", iter(())
        settings = {
            config: dict(
                HF_ENDPOINT=url,
                HUB_DATASETS_URL=url + "/datasets/{repo_id}/resolve/{revision}/{path}",
                HF_DATASETS_CACHE=tmp_path / "datasets",
                DOWNLOADED_DATASETS_PATH=tmp_path / "downloads",
                HF_HUB_OFFLINE=False,
                HF_UPDATE_DOWNLOAD_COUNTS=False,  # this and the next would ask other hosts
                USE_PARQUET_EXPORT=False,
            ),
            constants: dict(
                ENDPOINT=url,
                HUGGINGFACE_CO_URL_TEMPLATE=url + "/{repo_id}/resolve/{revision}/{filename}",
                HF_HUB_CACHE=str(tmp_path / "hub"),
                HF_HUB_OFFLINE=False,
                HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
                HF_HUB_DISABLE_TELEMETRY=True,
            ),
            revisions: dict(_WAITS_S=(0, 0)),
        }
        for module, values in settings.items():
            for name, value in values.items():
                monkeypatch.setattr(module, name, value)
        server.go_offline = lambda: [
            monkeypatch.setattr(m, "HF_HUB_OFFLINE", True) for m in (config, constants)
        ]
        yield server
        server.shutdown()


def text(revision=None):
    return load_data(DatasetConfig(name="d", path="lab/notes", revision=revision)).text


def test_offline_a_revision_gives_its_own_commit_or_is_refused(hub):
    assert (text(), text("v1")) == (TEXTS[NEW], TEXTS[OLD])
    hub.go_offline()
    assert [text(name) for name in (None, NEW, "v1", OLD)] == [TEXTS[NEW]] * 2 + [TEXTS[OLD]] * 2
    for revision in (UNSEEN, "v2"):
        with pytest.raises(InputError, match=f"revision {revision} .* is not in the local cache"):
            text(revision)


def test_a_passing_fault_is_retried_and_a_lasting_one_keeps_its_cause(hub, capsys):
    hub.faults = iter([429] * 1000)
    with pytest.raises(InputError, match="not in the local cache, and the Hub answered 429"):
        text()
    hub.faults = iter([429, 503])
    assert (text(), capsys.readouterr().err) == (TEXTS[NEW], "")
    hub.faults = iter([429] * 1000)
    assert text() == TEXTS[NEW]
    assert re.search(f"warning: .*cached commit {NEW[:12]}.*429", capsys.readouterr().err)


def test_a_refusal_fails_whatever_is_cached(hub):
    text()
    with pytest.raises(InputError, match="has no revision 'v2'"):
        text("v2")
    hub.faults = iter([401])
    with pytest.raises(InputError, match=r"401.*HF_TOKEN"):
        text()
