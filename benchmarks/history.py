"""Loading and reporting a year of nightly runs.

    python -m benchmarks.history [--nights 365] [--files 2000] [--repeats 3] [--commands-only]

Fills a store with 500 made-up rows a night, laid out as real runs leave it. Exits 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.report import write_reports
from orchestrator.store import load_results, read_rows
from orchestrator.store.schema import SCHEMA, as_parquet
from orchestrator.store.writer import ROWS_PER_FILE, new_file_name
from tests.orchestrator.rows import large_sweep, store_run

LOAD_TARGET = 1.5
REPORT_TARGET = 12.0
STATUS_TARGET_S = 3.0
QUERY_TARGET_S = 10.0


def fill(results: Path, nights: int) -> None:
    """Rows hold 8 windows' scores and no per-layer errors: more bulk would only slow plain pandas."""
    first, random = store_run(results, large_sweep()), np.random.default_rng(0)
    rows = read_rows(results)
    for night in range(1, nights):
        started = first.started_at + timedelta(days=night)
        run_id = f"{started:%Y%m%d-%H%M%S}-s"
        changed = {
            "run_id": [run_id] * len(rows),
            "created_at": pc.add(rows["created_at"], timedelta(days=night)),
            "time_ms": pc.multiply(rows["time_ms"], pa.array(random.normal(1, 0.02, len(rows)))),
        }
        table = pa.table({name: changed.get(name, rows[name]) for name in rows.column_names}, schema=SCHEMA)
        for start in range(0, len(table), ROWS_PER_FILE):
            content = as_parquet(table.slice(start, ROWS_PER_FILE))
            (results / "trials" / new_file_name(run_id)).write_bytes(content)
        record = first.model_copy(update={"started_at": started}).model_dump_json(indent=1)
        (results / "runs" / f"{run_id}.json").write_text(record.replace(first.run_id, run_id))


def command_seconds(command: str, results: Path) -> float:
    """The CPU time of a whole command, with the start of Python."""
    before = os.times()
    arguments = [sys.executable, "-m", "orchestrator.cli", command, "--results", str(results)]
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def time_commands(year: Path, tenth: Path, long: Path, repeats: int) -> bool:
    """Prints the commands' CPU times, and returns whether they meet their targets."""
    met = True
    for command, results, target in [
        ("status", tenth, STATUS_TARGET_S),
        ("status", long, STATUS_TARGET_S),
        ("best", year, QUERY_TARGET_S),
        ("report", year, QUERY_TARGET_S),
    ]:
        seconds = min(command_seconds(command, results) for _ in range(repeats))
        name = f"{command} on {len(os.listdir(results / 'trials')):,} files"
        print(f"{name:36}{seconds:6.2f} s of CPU time (target {target:g} s)", flush=True)
        met &= seconds <= target
    return met


def fastest(jobs: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """The jobs take turns, so that a busy moment slows them alike."""
    times = dict.fromkeys(jobs, float("inf"))
    for _ in range(repeats):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name] = min(times[name], time.perf_counter() - start)
    return times


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--files", type=int, default=2000, help="the size of the store for `status`")
    parser.add_argument("--commands-only", action="store_true", help="time only status, best and report")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        year, tenth = Path(folder, "year"), Path(folder, "tenth")
        fill(year, arguments.nights)
        fill(tenth, max(1, arguments.nights // 10))
        fill(long := Path(folder, "long"), arguments.files // 2)
        met = time_commands(year, tenth, long, arguments.repeats)
        if arguments.commands_only:
            return 0 if met else 1
        assert len(load_results(year, latest=False)) == arguments.nights * 500
        times = fastest(
            {
                "pd.read_parquet": lambda: pd.read_parquet(year / "trials"),
                "load_results": lambda: load_results(year),
                "load_results, every row": lambda: load_results(year, latest=False),
                "load_results, every row and column": lambda: load_results(year, latest=False, bulky=True),
                "reports from a tenth": lambda: write_reports(tenth),
                "reports from all": lambda: write_reports(year),
            },
            arguments.repeats,
        )
    for name, seconds in times.items():
        loading = name.startswith("load_results")
        against, target = (
            ("pd.read_parquet", LOAD_TARGET) if loading else ("reports from a tenth", REPORT_TARGET)
        )
        line = f"{name:36}{seconds:6.2f} s"
        if loading or name == "reports from all":
            line += f"  {seconds / times[against]:.2f} × {against} (target {target:g})"
            met &= seconds / times[against] <= target
        print(line)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
