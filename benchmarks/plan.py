"""`quantsweep plan` for 1,000 trials, against importing torch and transformers' models."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def fastest(command: list[str], repeats: int) -> float:
    """The least wall time of a command."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    methods = [
        {
            "method": "comb",
            "function": "all",
            "bits": [2, 3, 4, 6, 8],
            "params": ["nlr", "nlr_t"],
            "clip": [0, 0.001, 0.002, 0.005, 0.01],
        },
        {"method": "woq", "bits": list(range(2, 9)), "clip": [n / 1000 for n in range(7)]},
    ]
    with tempfile.TemporaryDirectory() as name:
        spec = Path(name) / "spec.json"
        spec.write_text(json.dumps({"models": [args.model], "datasets": ["pydoc"], "methods": methods}))
        command = ["-m", "orchestrator.cli", "plan", str(spec), "--results", name]
        printed = subprocess.run([sys.executable, *command, "--json"], check=True, capture_output=True).stdout
        plan = fastest(command, args.repeats)
    imports = fastest(["-c", "import torch, transformers.modeling_utils"], args.repeats)
    print(f"plan of {json.loads(printed)['planned']:,} trials: {plan:.2f} s; the imports: {imports:.2f} s")
    print(f"ratio: {plan / imports:.2f} (target: below 1)")


if __name__ == "__main__":
    main()
