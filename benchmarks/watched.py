"""Runs `quantsweep auto` as a user would, and adds up the CPU time and memory of all its processes."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.llama_cpp import once


class Usage(NamedTuple):
    cpu_seconds: float
    peak_bytes: int
    """The largest sum of proportional set sizes. It counts the mapped checkpoint too."""


def run_auto(model: str, folder: Path, *flags: str) -> Usage:
    """Leaves the export in `out`, the results in `results` and the cache in `cache`, all in the folder."""

    def run(path: Path) -> None:
        command = [sys.executable, "-m", "orchestrator.cli", "auto", model, "--out", "out", *flags]
        environment = os.environ | {"QUANTSWEEP_CACHE": str(folder / "cache")}
        path.write_text(json.dumps(_watch(subprocess.Popen(command, cwd=folder, env=environment))))

    return Usage(*json.loads(once(folder / "usage.json", run).path.read_text()))


def _watch(started: subprocess.Popen[bytes]) -> Usage:
    root, seconds, peak = psutil.Process(started.pid), {}, 0
    while started.poll() is None:
        memory = 0
        with contextlib.suppress(psutil.Error):
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    seconds[process] = sum(process.cpu_times()[:2])
                    memory += process.memory_full_info().pss
        peak = max(peak, memory)
        time.sleep(2)
    if started.returncode:
        raise SystemExit(f"auto exited with {started.returncode}")
    return Usage(sum(seconds.values()), peak)


def calibration_tokens(folder: Path) -> list[list[int]]:
    """The documents that the model wrote for `auto` to calibrate on."""
    (path,) = (folder / "results" / "texts").glob("calibration-*.json")
    return json.loads(path.read_bytes())["documents"]
