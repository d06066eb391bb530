"""`quantsweep auto` against scoring all of its candidates.

For each model and budget, `auto` starts with an empty cache. Then every candidate of its spec that fits is tuned
as its finalists were, and is scored on the test text.
Times are those of the workers' tasks. The grids of one model share the rows that they have in common, and each
counts their time.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import transformers
import yaml

from benchmarks import real
from orchestrator.query.runs import rows_of
from orchestrator.store import read_manifests
from orchestrator.store.location import locate

BUDGETS = {real.SMOL: [92.0, 100.0], "distilbert/distilgpt2": [60.0, 66.0]}
TARGET = 1.05


def quantsweep(folder: Path, cache: str, *arguments: object) -> float:
    """Runs a command in this folder with a cache of its own, and returns its wall time."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "orchestrator.cli", *map(str, arguments), "--in-process"]
    environment = os.environ | {"QUANTSWEEP_CACHE": str(folder / cache)}
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=sys.stderr)
    return time.perf_counter() - started


def last_run(folder: Path) -> tuple[Any, list[dict[str, Any]]]:
    """The manifest and the measured rows of the newest run."""
    results = locate(folder)
    manifest = read_manifests(results)[-1]
    return manifest, [row for row in rows_of(results, manifest)[0] if row["status"] == "ok"]


def compare(model: str, budget: float, options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """The figures of one model at one budget."""
    name = f"{budget:g}MB"
    flags = ["--max-size-mb", budget, "--effort", options.effort, "--out", name]
    wall = quantsweep(folder, f"cache-auto-{name}", "auto", model, *flags, "--results", f"auto-{name}")
    search, rows = last_run(folder / f"auto-{name}")
    pick = next(row for row in rows if row["trial_id"] == search.picks[0].finalists[0].trial_id)

    spec = yaml.safe_load((folder / f"{name}.yaml").read_text())
    del spec["search"]
    ours = [entry for entry in spec["methods"] if entry["method"] == "gguf"]
    spec["methods"] = [entry | {"tune": entry.get("tune", [0])[-1]} for entry in ours]
    (folder / f"grid-{name}.yaml").write_text(yaml.safe_dump(spec))
    shutil.copytree(folder / f"auto-{name}/texts", folder / "grid/texts", dirs_exist_ok=True)
    quantsweep(folder, f"cache-grid-{name}", "run", f"grid-{name}.yaml", "--results", "grid")
    _, grid = last_run(folder / "grid")
    fitting = [row for row in grid if row["method"] != "base" and row["file_size_mb"] <= budget]
    best, second = sorted(fitting, key=lambda row: row["kl_divergence"])[:2]

    return {
        "model": model,
        "budget_mb": budget,
        "candidates": len(fitting),
        "raced": search.picks[0].raced,
        "pick": pick["params"],
        "pick_kl": pick["kl_divergence"],
        "best": best["params"],
        "pick_over_best": pick["kl_divergence"] / best["kl_divergence"],
        "target": TARGET,
        "second_over_best": second["kl_divergence"] / best["kl_divergence"],
        "tuning_kept": sum("discarded" not in (row["notes"] or "") for row in fitting),
        "auto_s": search.environment["worker_seconds"],
        "auto_wall_s": wall,
        "grid_s": sum(row["trial_s"] for row in grid),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=list(BUDGETS))
    parser.add_argument("--budget", nargs="+", type=float, help="In MB. The default models have their own.")
    parser.add_argument("--effort", default="low")
    parser.add_argument("--keep", type=Path, help="Work in this folder, and leave the results there.")
    options = parser.parse_args()
    if not options.budget and not set(options.model) <= set(BUDGETS):
        parser.error("another model needs --budget")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        for model in options.model:
            folder = (options.keep or Path(scratch)).absolute() / Path(model).name
            folder.mkdir(parents=True)
            for budget in options.budget or BUDGETS[model]:
                print(json.dumps(compare(model, budget, options, folder)), flush=True)


if __name__ == "__main__":
    main()
