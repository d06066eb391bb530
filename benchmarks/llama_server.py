"""Starts llama-server on the loopback interface, and asks it things."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from quant.targets.gguf import llama_cpp_program

_TIMEOUT = 600


@contextlib.contextmanager
def serving(arguments: Sequence[object], log: Path) -> Iterator[int]:
    """Yields the port once the model is loaded. The log is whole after the block."""
    if (program := llama_cpp_program("llama-server")) is None:
        raise SystemExit("llama-server is not in the folder that QUANTSWEEP_LLAMA_CPP names, or else on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [
        program,
        *arguments,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-t",
        1,
        "--fit",
        "off",
        "--no-warmup",
    ]
    with (
        log.open("w") as output,
        subprocess.Popen([*map(str, words)], stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + _TIMEOUT
            while not _is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(
                        f"llama-server did not start:\n{log.read_text(errors='replace')[-2000:]}"
                    )
                time.sleep(0.05)
            yield port
        finally:
            server.terminate()


def reported_bytes(arguments: Sequence[object]) -> dict[str, float]:
    """The server's own account of each kind of buffer: `model`, `KV`, `RS`, `output` and `compute`."""
    with tempfile.TemporaryDirectory() as scratch:
        with serving([*arguments, "--verbose"], log := Path(scratch, "log")):
            pass
        lines = re.findall(r"(\w+) buffer size = +([\d.]+) MiB", log.read_text(errors="replace"))
    return {kind: sum(float(size) for own, size in lines if own == kind) * 2**20 for kind, _ in lines}


def chat(arguments: Sequence[object], prompt: str, tokens: int, **options: object) -> str:
    """The server's greedy reply."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0}
    with tempfile.TemporaryDirectory() as scratch, serving(arguments, Path(scratch, "log")) as port:
        status, answer = _ask(port, "/v1/chat/completions", body | options)
    if status != 200:
        raise RuntimeError(f"llama-server answered {answer}")
    return answer["choices"][0]["message"]["content"]


def _is_ready(port: int) -> bool:
    try:
        return _ask(port, "/health")[0] == 200
    except OSError:
        return False


def _ask(port: int, path: str, body: object = None) -> tuple[int, Any]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        return response.status, json.load(response)
