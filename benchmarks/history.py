"""Loading and reporting a year of nightly runs.

    python -m benchmarks.history [--nights 365] [--repeats 3]

Fills a store with 500 made-up rows a night, laid out as real runs leave it. Exits 1 if a target is missed.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from orchestrator.report import write_reports
from orchestrator.store import load_results
from tests.orchestrator.rows import large_sweep, store_run

LOAD_TARGET = 1.5
REPORT_TARGET = 12.0


def fill(results: Path, nights: int) -> None:
    """Rows hold 8 windows' scores and no per-layer errors: more bulk would only slow plain pandas."""
    rows, random = large_sweep(), np.random.default_rng(0)
    for night in range(nights):
        noise = random.normal(1, 0.02, len(rows))
        store_run(
            results,
            [r | {"time_ms": r.get("time_ms", 0) * n} for r, n in zip(rows, noise, strict=True)],
            night,
        )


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
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        year, tenth = Path(folder, "year"), Path(folder, "tenth")
        fill(year, arguments.nights)
        fill(tenth, max(1, arguments.nights // 10))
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
    met = True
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
