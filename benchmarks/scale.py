"""How busy the dispatcher keeps many workers, and how the driver's cost grows with the trials.

Trials are stand-ins that sleep. Ray, the dispatcher, the store and the reports are real.
"""

import argparse
import contextlib
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.standin import write_model
from orchestrator.run import RunOptions, execute
from orchestrator.spec import SweepSpec
from orchestrator.store import read_rows
from tests.tiny import write_text


def sweep(folder: Path, trials: int, seconds: float, workers: int) -> dict[str, list[tuple[float, float]]]:
    """Runs so many stand-ins, and returns when each began and ended, by logical GPU."""
    clips = [number / 1e5 for number in range(trials - 1)]
    spec = SweepSpec.from_dict(
        {
            "models": [write_model(folder / "model", seconds)],
            "datasets": [write_text(folder / "text.txt")],
            "methods": [{"method": "woq", "bits": 4, "clip": clips}],
            "resources": {"device": "cpu", "gpus": 1},
        }
    )
    options = RunOptions(folder / "results", workers=workers, session="benchmarks.standin:SleepingSession")
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
        execute(spec, options)
    spans = defaultdict(list)
    for row in read_rows(options.results, ["gpu_id", "window_nll"]).to_pylist():
        spans[row["gpu_id"]].append(tuple(row["window_nll"]))
    assert sum(map(len, spans.values())) == trials
    return spans


def utilisation(folder: Path, gpus: int, rounds: int) -> None:
    """From when the last GPU gets its first trial until the first GPU has run out of trials."""
    spans = sweep(folder, gpus * rounds, 5.0, gpus)
    if len(spans) < gpus:
        raise SystemExit(
            f"only {len(spans)} of {gpus} workers got a trial; raise --rounds, or use an idle machine"
        )
    start = max(min(own)[0] for own in spans.values())
    stop = min(max(own)[1] for own in spans.values())
    busy = sum(max(0, min(end, stop) - max(begin, start)) for own in spans.values() for begin, end in own)
    share = busy / (gpus * (stop - start))
    print(f"{gpus} logical GPUs, 5-second trials: {share:.1%} busy over {stop - start:.0f} s (target: 95%)")


def growth(folder: Path, workers: int) -> None:
    """The driver's CPU time for the whole run, and the wall time from the first trial to the last."""
    sweep(folder / "warm", 10, 0, workers)  # imports would flatter the ratio
    figures = []
    for trials in (1000, 10_000):
        before = time.process_time()
        spans = [span for own in sweep(folder / str(trials), trials, 0, workers).values() for span in own]
        cpu, wall = time.process_time() - before, max(end for _, end in spans) - min(spans)[0]
        figures.append((cpu, wall))
        print(f"{trials:,} instant trials: driver CPU {cpu:.1f} s; {trials / wall:.0f} trials a second")
    (small_cpu, small_wall), (cpu, wall) = figures
    print(
        f"10,000 over 1,000: {cpu / small_cpu:.1f}× driver CPU, {wall / small_wall:.1f}× wall (target: 12×)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["busy", "growth"], help="only this part")
    parser.add_argument("--gpus", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=10, help="5-second trials for each GPU")
    parser.add_argument("--workers", type=int, default=8, help="for the instant trials")
    args = parser.parse_args()
    os.environ.pop("RAY_ADDRESS", None)
    with tempfile.TemporaryDirectory() as folder:
        if args.part != "growth":
            utilisation(Path(folder) / "busy", args.gpus, args.rounds)
        if args.part != "busy":
            growth(Path(folder), args.workers)


if __name__ == "__main__":
    main()
