"""Plain `pd.read_parquet` beside two running drivers, in a bucket and in a folder. No read may fail or double a row.

    python -m benchmarks.plain_reads [--reads 500]

Each driver runs one short sweep of stand-in trials after another, so that many runs start and end during the reads.
Every 10 reads they move to empty results, which keeps the reads short. It moves itself into a network namespace
with only loopback.
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pandas as pd

from benchmarks.s3_server import BUCKET, is_isolated, isolated, s3_server, why_unavailable
from benchmarks.standin import write_model
from orchestrator.run import RunOptions, execute
from orchestrator.spec import SweepSpec
from orchestrator.store import read_manifests, read_rows

CHECKOUT = Path(__file__).parents[1]  # where a driver finds `benchmarks`, which is not installed
READS_OF_EACH = 10
FAULTS = ("failed", "doubled", "lost")


def drive(folder: Path, first: int) -> None:
    """Sweeps into the results that the file `where` names, for as long as there is one."""
    for number in itertools.count(first, 2):
        try:
            results = (folder / "where").read_text()
        except FileNotFoundError:
            return
        model = write_model(folder / f"model-{number}", seconds=0.1, weight=number)
        methods = [{"method": "woq", "bits": [3, 4, 8]}]
        spec = {"models": [str(model)], "datasets": [str(folder / "text.txt")], "methods": methods}
        options = RunOptions(results, in_process=True, session="benchmarks.standin:SleepingSession")
        execute(SweepSpec.from_dict(spec), options)


def read_beside_drivers(folder: Path, prefix: str, reads: int) -> Counter[str]:
    """Counts the reads, those with each fault, and the runs that ended while their results were being read."""
    folder.mkdir()
    (folder / "text.txt").write_text("the stand-in reads none of this\n" * 500)
    counts, drivers = Counter(dict.fromkeys(FAULTS, 0)), []
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "output.txt").open("wb"))
        for start in range(0, reads, READS_OF_EACH):
            results = f"{prefix}/{start}"
            (folder / "next").write_text(results)
            (folder / "next").replace(folder / "where")
            for first in range(len(drivers), 2):
                code = f"from benchmarks.plain_reads import *; drive(Path({str(folder)!r}), {first})"
                driver = subprocess.Popen([sys.executable, "-c", code], stderr=log, cwd=CHECKOUT)
                drivers.append(stack.enter_context(driver))
                stack.callback((folder / "where").unlink, missing_ok=True)
            while len(set(read_rows(results, ["run_id"])["run_id"].to_pylist())) < 2:
                if any(driver.poll() is not None for driver in drivers):
                    break
                time.sleep(0.1)
            counts["runs ended"] -= _ended(results)
            counts.update(_read(results, min(READS_OF_EACH, reads - start)))
            counts["runs ended"] += _ended(results)
            print(f"{counts['reads']} reads", end="\r", file=sys.stderr)
    if any(driver.returncode for driver in drivers):
        raise SystemExit(f"a driver failed:\n{(folder / 'output.txt').read_text()[-4000:]}")
    return counts


def _ended(results: str) -> int:
    return sum(manifest.state != "running" for manifest in read_manifests(results))


def _read(results: str, reads: int) -> Counter[str]:
    counts, seen = Counter(reads=reads), set()
    for _ in range(reads):
        time.sleep(0.05)
        try:
            found = pd.read_parquet(f"{results}/trials")["trial_id"]
        except (OSError, ValueError) as error:
            print(error, file=sys.stderr)
            counts["failed"] += 1
            continue
        counts["doubled"] += not found.is_unique
        counts["lost"] += not seen <= set(found)
        seen |= set(found)
    counts["rows"] = len(seen)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--reads", type=int, default=500)
    parser.add_argument("--only", choices=["bucket", "folder"])
    args = parser.parse_args()
    if reason := why_unavailable():
        raise SystemExit(f"the benchmark {reason}")
    if not is_isolated():
        os.execvp("unshare", isolated(sys.executable, "-m", "benchmarks.plain_reads", *sys.argv[1:]))
    faults = 0
    with tempfile.TemporaryDirectory() as folder, s3_server(Path(folder, "server")):
        for name, prefix in (("bucket", f"s3://{BUCKET}"), ("folder", f"{folder}/results")):
            if args.only in (None, name):
                counts = read_beside_drivers(Path(folder, name), prefix, args.reads)
                print(f"{name}: {', '.join(f'{n} {what}' for what, n in counts.items())}", flush=True)
                faults += sum(counts[fault] for fault in FAULTS)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
