"""A grid of 24 `woq` trials and `base`, as whole commands: quantsweep against two Ray Tune sweeps.

All three call the same `Session.run` on the same trials, with the same cores, so only the orchestration
differs. The tuned sweep reuses its actors, and with them the model and the baseline.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ARMS = ("quantsweep", "tuned", "default")
_sessions: dict[str, Any] = {}


def write_spec(path: Path, model: str, data: str) -> None:
    """The work of all three."""
    grid = {"method": "woq", "bits": [3, 4, 5, 6, 7, 8], "group_size": [None, 64], "symmetric": [True, False]}
    spec = {
        "models": [model],
        "datasets": [data],
        "eval": {"window": 512, "max_tokens": 2048},
        "methods": [grid],
    }
    path.write_text(json.dumps(spec))


def objective(config: dict[str, int], trials: list[Any], data: Any, home: str) -> dict[str, Any]:
    """One Tune trial. The session lasts as long as its process: one trial, unless actors are reused."""
    os.environ["HOME"] = home
    from benchmarks.tune import _sessions
    from quant.runtime.session import Session

    trial = trials[config["index"]]
    if trial.device not in _sessions:
        _sessions[trial.device] = Session(trial.device)
    measurement = _sessions[trial.device].run(trial, data)
    return {"id": trial.trial_id, "perplexity": measurement.perplexity, "time_ms": measurement.time_ms}


def run_tune(spec: Path, output: Path, tuned: bool) -> None:
    """The whole of a Ray Tune command. Its Ray is started as ours is, on loopback."""
    from ray import tune

    from orchestrator.cluster.embedded import embedded_ray
    from orchestrator.planning.machine import local_node
    from orchestrator.planning.plan import make_plan
    from orchestrator.planning.sizing import choose_device, make_request
    from orchestrator.spec import SweepSpec

    plan, node = make_plan(SweepSpec.from_file(spec)), local_node()
    device = choose_device(plan.spec.resources, [node])
    trials, (corpus,) = plan.trials(device), plan.corpora.values()
    request = make_request(plan.spec.resources, device, [node], trials, None)
    trainable = tune.with_resources(objective, {"cpu": request.threads(node), "gpu": request.gpus})
    home = str(Path.home())
    with embedded_ray(int(node.cpus), int(node.gpus)):
        grid = tune.Tuner(
            tune.with_parameters(trainable, trials=trials, data=corpus.scored, home=home),
            param_space={"index": tune.grid_search(list(range(len(trials))))},
            tune_config=tune.TuneConfig(reuse_actors=tuned),
            run_config=tune.RunConfig(storage_path=str(output), verbose=0 if tuned else 1),
        ).fit()
        grid.get_dataframe().rename(columns={"id": "ours"})[["ours", "perplexity"]].to_json(
            output / "scores.json"
        )


def time_arm(arm: str, spec: Path, output: Path) -> tuple[float, dict[str, float]]:
    """The wall time of one command, and its perplexities by trial."""
    import pandas as pd

    command = ["benchmarks.tune", "--be", arm, str(spec), str(output)]
    if arm == "quantsweep":
        command = ["orchestrator.cli", "run", str(spec), "--results", str(output)]
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        raise SystemExit(f"{arm} failed:\n{done.stderr[-4000:]}")
    if arm == "quantsweep":
        return seconds, pd.read_parquet(output / "trials").set_index("trial_id").perplexity.to_dict()
    return seconds, pd.read_json(output / "scores.json", dtype={"ours": str}).set_index(
        "ours"
    ).perplexity.to_dict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--data", default="pydoc", help="a preset, or an absolute path")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--be", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ.pop("RAY_ADDRESS", None)
    if args.be:
        run_tune(Path(args.be[1]), Path(args.be[2]), tuned=args.be[0] == "tuned")
        return
    with tempfile.TemporaryDirectory() as name:
        spec = Path(name) / "spec.json"
        write_spec(spec, args.model, args.data)
        measured = {}
        for arm in args.arms:
            measured[arm] = time_arm(arm, spec, Path(name) / arm)
            print(f"{arm}: {measured[arm][0]:.1f} s", flush=True)
    ours, scores = measured.get("quantsweep", (None, {}))
    for arm, target in (("tuned", 1), ("default", 2)):
        if ours and arm in measured:
            seconds, theirs = measured[arm]
            gap = max(abs(theirs[trial] / score - 1) for trial, score in scores.items())
            print(
                f"{arm} Tune: {seconds / ours:.2f}× our time (target: {target}×); scores differ by {gap:.0e}"
            )


if __name__ == "__main__":
    main()
