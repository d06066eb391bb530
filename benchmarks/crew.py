"""`quantsweep auto` on the CPU with one worker and with two, of one thread each, and with two that are killed.

Each run has an empty cache and starts its own Ray. A time is that of the whole command, export included. Work is the
workers' CPU time in their tasks, which leaves out their imports. Further flags go to `auto`.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from quant.export.receipt import read_receipt

SPEED_UP, REPEATED, KILLS = 1.7, 0.1, 10
_ONE_THREAD = """
import sys
from orchestrator.cli import main
from orchestrator.planning.sizing import Request
Request.threads = lambda *_: 1
main(sys.argv[1:])
"""


def run(folder: Path, flags: list[str], workers: int, kills_at: list[float]) -> dict[str, Any]:
    """Kills a worker that is in a task whenever the work done passes one of these numbers of seconds."""
    folder.mkdir(parents=True)
    command = [sys.executable, "-c", _ONE_THREAD, "auto", *flags, "--no-timing", "--out", "out"]
    environment = os.environ | {"QUANTSWEEP_CACHE": str(folder / "cache")}
    started, choose, kills = time.perf_counter(), random.Random(0).choice, 0
    first: dict[psutil.Process, float] = {}
    last: dict[psutil.Process, float] = {}

    def work() -> float:
        return sum(last.values()) - sum(first.values())

    with psutil.Popen(
        [*command, "--workers", str(workers)], cwd=folder, env=environment, stdout=sys.stderr
    ) as driver:
        while driver.poll() is None:
            busy = []
            for process in driver.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    title, seconds = " ".join(process.cmdline()), sum(process.cpu_times()[:4])
                    if title.startswith("ray::Worker") and (
                        process in first or "perform" in title or "progress" in title
                    ):
                        first.setdefault(process, seconds)
                        last[process] = seconds
                        busy.append(process)
            if busy and kills < len(kills_at) and work() > kills_at[kills]:
                choose(busy).kill()
                kills += 1
            time.sleep(0.5)
    if driver.returncode:
        raise subprocess.CalledProcessError(driver.returncode, command)
    receipt = read_receipt(folder / "out")
    assert receipt
    files = [receipt.files[name].model_dump() for name in receipt.weights]
    found = {"wall_s": time.perf_counter() - started, "work_s": work(), "kills": kills, "files": files}
    print(json.dumps({"run": folder.name, **found}), flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--only", choices=["speed", "kills"])
    parser.add_argument("--keep", type=Path, help="Work in this folder, and leave the results there.")
    options, flags = parser.parse_known_args()
    flags, misses = [options.model, *flags], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        two = run(folder / "two", flags, 2, [])
        if options.only != "kills":
            one = run(folder / "one", flags, 1, [])
            ratio, same = one["wall_s"] / two["wall_s"], one["files"] == two["files"]
            print(json.dumps({"speed_up": ratio, "same_file": same}), flush=True)
            misses += [f"two workers must make the same file {SPEED_UP} times as fast"] * (
                ratio < SPEED_UP or not same
            )
        if options.only != "speed":
            killed = run(
                folder / "killed", flags, 2, [two["work_s"] * (n + 0.5) / KILLS for n in range(KILLS)]
            )
            share, same = killed["work_s"] / two["work_s"] - 1, killed["files"] == two["files"]
            print(json.dumps({"repeated": share, "same_file": same}), flush=True)
            missed = share > REPEATED or not same or killed["kills"] < KILLS
            misses += [
                f"{KILLS} kills must give the same file, and repeat at most {REPEATED:.0%} of the work"
            ] * missed
    if misses:
        raise SystemExit("; ".join(misses))


if __name__ == "__main__":
    main()
