"""One process of vLLM's environment, which predicts from any number of exports. It can reach only loopback."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from benchmarks.s3_server import isolated

_SETTINGS = dict(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1")
_SETTINGS |= dict(VLLM_TARGET_DEVICE="cpu", GLOO_SOCKET_IFNAME="lo", VLLM_LOGGING_LEVEL="WARNING")
_SETTINGS |= dict(TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1", PYTHONPATH="")


class RefusedError(Exception):
    """vLLM raised an error. This holds its traceback."""


@contextlib.contextmanager
def started(scratch):
    """Yields a function from a folder and one window's ids to vLLM's logits."""
    python = Path(os.environ.get("QUANTSWEEP_VLLM", "/nowhere"), "bin", "python")
    if not python.exists():
        pytest.skip("QUANTSWEEP_VLLM does not name an environment that .ci/install-vllm made")
    if not shutil.which("unshare") or subprocess.run(isolated("true"), capture_output=True).returncode:
        pytest.skip("vLLM is run in a network namespace, from `unshare` and `ip`")
    command = isolated(str(python), "-P", str(Path(__file__).with_name("vllm_on_cpu.py")))
    folders = {name: str(scratch) for name in ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT")}
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    log, out = scratch / "vllm.log", scratch / "logits.pt"

    def logits(folder, ids):
        request = {"folder": str(folder), "tokens": ids.tolist(), "out": str(out)}
        print(json.dumps(request), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            pytest.fail(f"vLLM's process has ended: {log.read_text()[-3000:]}")
        if error := json.loads(answer).get("error"):
            raise RefusedError(error[-2000:])
        return torch.load(out)

    with (
        log.open("w") as errors,
        subprocess.Popen(command, env=os.environ | _SETTINGS | folders, stderr=errors, **pipes) as process,
    ):
        try:
            yield logits
        finally:
            process.kill()
