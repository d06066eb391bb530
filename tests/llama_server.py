"""llama-server on loopback, and the folders that tests take from outside the project."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import pytest


def outside(variable, what):
    """The folder that an environment variable names. Without it, the test is skipped."""
    if not (folder := os.environ.get(variable)) or not Path(folder).is_dir():
        pytest.skip(f"{variable} does not name the folder of {what}")
    return Path(folder)


def llama_cpp_source():
    return outside("QUANTSWEEP_LLAMA_CPP_SOURCE", "llama.cpp's source")


@contextlib.contextmanager
def llama_server(path, flag="-m"):
    """Serves a file. It yields a function that sends a route a body, or none, and returns the answer."""
    if (program := shutil.which("llama-server", path=os.environ.get("QUANTSWEEP_LLAMA_CPP") or None)) is None:
        pytest.skip("llama-server is not in the folder that QUANTSWEEP_LLAMA_CPP names, or else on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [flag, path, "--host", "127.0.0.1", "--port", port, "--offline", "--no-warmup", "--fit", "off"]
    options += ["-t", 1, "-c", 256, "-b", 32, "-np", 1]

    def ask(route, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("GET" if body is None else "POST", route, body and json.dumps(body))
            answer = connection.getresponse()
            content = json.loads(answer.read())
        assert answer.status == 200, content
        return content

    server = subprocess.Popen(
        [program, *map(str, options)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env={**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
    )
    limit, log = threading.Timer(300, server.kill), ""
    draining = threading.Thread(target=server.stdout.read)
    limit.start()
    try:
        while "is listening on" not in log:
            line = server.stdout.readline()
            assert line, f"llama-server did not start:\n{log[-3000:]}"
            log += line
        draining.start()
        yield ask
    finally:
        limit.cancel()
        server.kill()
        server.wait()
        if draining.ident:
            draining.join()
        server.stdout.close()
