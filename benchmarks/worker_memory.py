"""The resident memory of one Ray worker after 200 trials on a tiny model, against that after 10."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any

import psutil

from orchestrator.run import RunOptions, execute
from orchestrator.spec import SweepSpec
from orchestrator.store import read_rows
from quant.config.measurement import Measurement
from quant.runtime.session import Session
from tests.tiny import tiny_model, write_text


class MeteredSession(Session):
    """Puts the process's resident size in each row, in place of its reserved memory."""

    def run(self, *arguments: Any, **options: Any) -> Measurement:
        measurement = super().run(*arguments, **options)
        measurement.peak_mem_reserv_mb = psutil.Process().memory_info().rss / 1e6
        return measurement


def main() -> None:
    os.environ.pop("RAY_ADDRESS", None)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        grids = [
            {"method": "woq", "bits": list(range(2, 9)), "clip": [n / 1000 for n in range(15)]},
            {"method": "comb", "function": "all", "bits": [2, 3, 4, 6, 8]},
        ]
        spec = SweepSpec.from_dict(
            {
                "models": [tiny_model(folder / "model")],
                "datasets": [write_text(folder / "text.txt")],
                "eval": {"window": 64, "max_tokens": 256},
                "methods": grids,
            }
        )
        options = RunOptions(folder / "results", workers=1, session="benchmarks.worker_memory:MeteredSession")
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
            execute(spec, options)
        sizes = read_rows(options.results).sort_by("created_at")["peak_mem_reserv_mb"].to_pylist()
    early, late = sizes[9], sizes[199]
    print(f"10 trials: {early:.1f} MB; 200: {late:.1f} MB; {late / early - 1:+.1%} (target: within 5%)")


if __name__ == "__main__":
    main()
