import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.nightly.webhook import URL_VARIABLE
from tests.orchestrator.nightly.tiny_sweep import Sweep


@pytest.fixture
def sweep(tmp_path, llama_dir, text_file):
    return Sweep(tmp_path, llama_dir, text_file)


@pytest.fixture(autouse=True)
def no_real_webhook(monkeypatch):
    monkeypatch.delenv(URL_VARIABLE, raising=False)


@pytest.fixture
def webhook(monkeypatch, no_real_webhook):
    """A loopback server that the environment names. `.texts` is what it was told; `.status` is its answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.headers["Content-Type"] == "application/json"
            server.texts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            server.may_answer.wait(10)
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.texts, server.status, server.may_answer = [], 200, threading.Event()
    server.may_answer.set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv(URL_VARIABLE, f"http://127.0.0.1:{server.server_port}/services/s3cr3t-path")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.may_answer.set()
    server.shutdown()
    server.server_close()
