"""200 real trials on tiny models over 3 nodes, while workers, nodes and the driver are killed.

The sweep must end with exactly 200 rows, whose scores equal those of an undisturbed run.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pandas as pd
import psutil

from benchmarks.loopback_cluster import LoopbackCluster, loopback_cluster
from orchestrator.store import read_rows
from tests.tiny import tiny_model, write_text

TRIALS = 200
KILLS = {"worker": 14, "node": 4, "driver": 4}
SCORES = ["perplexity", "accuracy", "kl_divergence", "top1_agreement", "bits_per_weight", "peak_mem_alloc_mb"]


def write_spec(folder: Path) -> Path:
    """Two models, each with base, 63 trials of woq and 36 of comb."""
    spec = {
        "models": [str(tiny_model(folder / arch, arch)) for arch in ("llama", "gpt2")],
        "datasets": [str(write_text(folder / "text.txt"))],
        "eval": {"window": 64, "max_tokens": 256},
        "methods": [
            {
                "method": "woq",
                "bits": list(range(2, 9)),
                "clip": [0, 0.01, 0.02],
                "group_size": [None, 16, 32],
            },
            {"method": "comb", "function": [f"comb_{n}" for n in range(18)], "bits": [3, 4]},
        ],
        "resources": {"device": "cpu", "gpus": 1, "retries": sum(KILLS.values())},
    }
    (folder / "spec.json").write_text(json.dumps(spec))
    return folder / "spec.json"


def start(spec: Path, results: Path, cluster: LoopbackCluster) -> subprocess.Popen[bytes]:
    """Starts the driver, whose output goes to a file beside the results."""
    command = [sys.executable, "-m", "orchestrator.cli", "run", str(spec), "--results", str(results)]
    with results.with_suffix(".log").open("ab") as log:
        return subprocess.Popen([*command, "--address", cluster.address], stdout=log, stderr=log)


def busy_workers(cluster: LoopbackCluster) -> list[tuple[object, psutil.Process]]:
    """The cluster's worker processes that are in a trial, with their nodes."""
    found = []
    for node in cluster.nodes:
        for process in cluster.processes(node):
            with contextlib.suppress(psutil.Error):
                if "Worker.perform" in " ".join(process.cmdline()):
                    found.append((node, process))
    return found


def disturbed(spec: Path, results: Path, cluster: LoopbackCluster, seed: int) -> Counter[str]:
    """Runs the sweep to its end, with a kill every few rows."""
    rng = random.Random(seed)
    victims = [kind for kind, number in KILLS.items() for _ in range(number)]
    rng.shuffle(victims)
    rows_apart = (TRIALS - 40) // len(victims)
    killed: Counter[str] = Counter()
    driver = start(spec, results, cluster)
    try:
        while driver.poll() is None:
            time.sleep(rng.uniform(0.05, 0.3))
            rows = read_rows(results, ["trial_id"]).num_rows
            if not victims or rows < rows_apart * (killed.total() + 1) or not (busy := busy_workers(cluster)):
                continue
            (node, worker), kind = rng.choice(busy), victims.pop()
            if kind == "worker":
                worker.kill()
            elif kind == "node":
                cluster.kill_node(node)
                cluster.add_node(num_gpus=1)
            else:
                driver.kill()
                driver.wait()
                assert len(pd.read_parquet(results / "trials")) >= rows
                driver = start(spec, results, cluster)
                psutil.wait_procs([process for _, process in busy], timeout=30)
            killed[kind] += 1
            print(f"{rows} rows: killed a {kind}", file=sys.stderr)
    finally:
        driver.kill()
    if driver.wait():
        raise SystemExit(results.with_suffix(".log").read_text()[-4000:])
    return killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, loopback_cluster() as cluster:
        folder = Path(name)
        spec = write_spec(folder)
        for _ in range(3):
            cluster.add_node(num_gpus=1)
        if start(spec, folder / "calm", cluster).wait():
            raise SystemExit((folder / "calm.log").read_text()[-4000:])
        killed = disturbed(spec, folder / "chaos", cluster, args.seed)
        calm, chaos = (
            pd.read_parquet(folder / run / "trials").set_index("trial_id").sort_index()
            for run in ("calm", "chaos")
        )
    same = calm[["status", *SCORES]].equals(chaos[["status", *SCORES]])
    print(f"{killed.total()} kills: {', '.join(f'{number} {kind}s' for kind, number in killed.items())}")
    print(f"{len(chaos)} rows of {chaos.index.nunique()} trials; {(chaos.attempts > 1).sum()} were retried")
    print(f"scores are {'bit for bit' if same else 'NOT'} those of the undisturbed run")
    if not (same and len(chaos) == TRIALS and killed.total() >= 20):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
