"""A search over the 19 functions at 4 bits, against the full grid: its pick, and the worker time of each.

Worker time is that of every job on every worker: checks, the baseline, fits, races and full trials.
"""

import tempfile
from pathlib import Path

from benchmarks.real import SMOL, calibration_path, parser
from orchestrator import SweepSpec, load_results
from orchestrator.run import RunOptions, execute


def main() -> None:
    arguments = parser(__doc__, models=["distilbert/distilgpt2", SMOL])
    arguments.add_argument("--max-tokens", type=int, default=16384)
    arguments.add_argument("--workers", type=int, default=1)
    arguments.add_argument("--cpus", type=int, help="the cores of one worker")
    arguments.add_argument("--keep", type=Path, help="keep the two results folders of each model here")
    args = arguments.parse_args()
    for model in args.model:
        spec = {
            "models": [model],
            "datasets": [args.data],
            "calibration": calibration_path(args),
            "eval": {"window": 512, "max_tokens": args.max_tokens},
            "methods": [{"method": "comb", "function": "all", "params": "nlr", "bits": 4}],
            "resources": {"cpus": args.cpus},
        }
        seconds, scores = {}, {}
        with tempfile.TemporaryDirectory() as name:
            for arm, search in (("search", {}), ("grid", None)):
                folder = (args.keep or Path(name)) / Path(model).name / arm
                options = RunOptions(folder, workers=args.workers, force=True)
                manifest = execute(SweepSpec.from_dict(spec | {"search": search}), options)
                seconds[arm] = manifest.environment["worker_seconds"]
                print(f"{model}, {arm}: {seconds[arm]:.0f} s", flush=True)
                rows = load_results(folder, run_id=manifest.run_id, status="ok")
                scores[arm] = rows[rows.method != "base"].set_index("function").kl_divergence.sort_values()
        full, quick = seconds["grid"], seconds["search"]
        grid, pick = scores["grid"], scores["search"].index[0]
        print(f"{model}: the grid's best is {grid.index[0]}, KL {grid.iloc[0]:.4f}, in {full:.0f} s")
        print(f"  the search picks {pick}, {grid[pick] / grid.iloc[0] - 1:+.1%} in KL (target: within 5%),")
        print(f"  in {quick:.0f} s, {quick / full:.3f} of the time (target: 0.2)")


if __name__ == "__main__":
    main()
