"""The schemes that vLLM serves, beside llm-compressor's, on 4,096 tokens in windows of 512.

`--peer FOLDER` reads the scores that benchmarks/llm_compressor_gptq.py wrote. `--export` also exports each trial and
scores it in a new process, in bfloat16 and where transformers can in float32.
The exit status is 1 if a target is missed.
"""

import dataclasses
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from benchmarks.real import Case, parser
from quant.config.measurement import Measurement
from quant.export.trial import export_trial
from quant.models.sources import fetch_model
from quant.runtime.evaluator import make_evaluator
from quant.runtime.session import Session

CALIBRATED = {"rounding": "gptq", "sequential": True}
SMOOTHED = {"rounding": "gptq", "smoothquant": 0.5}
# Each scheme's settings, and the most KL that it may have for each unit of llm-compressor's best.
ROWS: dict[str, tuple[dict[str, Any], float | None]] = {
    "w4a16": ({"method": "awq", "bits": 4, "group_size": 64, "symmetric": False, **CALIBRATED}, 0.8),
    "nvfp4": ({"method": "nvfp4", "weighted": True, "rounding": "gptq"}, 0.8),
    "w8a8": ({"method": "woq", "bits": 8, "activations": "int8", **SMOOTHED}, 1.0),
    "fp8": ({"method": "fp8", "activations": "fp8", **CALIBRATED}, 1.0),
    "kv": ({"method": "woq", "bits": 8, "kv_cache": "fp8"}, None),
}


def peer_scores(folder: Path | None, base: Measurement) -> dict[str, dict[str, Any]]:
    """By recipe. The original's perplexity shows that they are of the same model on the same windows."""
    found = (
        {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))} if folder else {}
    )
    for name, scores in found.items():
        if not math.isclose(scores["base_perplexity"], base.perplexity or 0, rel_tol=1e-4):
            sys.exit(f"{name} was scored on another model or another text")
    return found


def compare(rows: dict[str, Measurement], peers: dict[str, dict[str, Any]]) -> bool:
    table, met = [], True
    for name, row in rows.items():
        table.append(
            [name, "ours", row.kl_divergence, row.perplexity, row.file_size_mb, "; ".join(row.runs_on or [])]
        )
        theirs = {recipe: scores for recipe, scores in peers.items() if recipe.partition("-")[0] == name}
        table += [[name, recipe, one["kl_divergence"], one["perplexity"]] for recipe, one in theirs.items()]
        if theirs and (target := ROWS[name][1]):
            ratio = row.kl_divergence / min(scores["kl_divergence"] for scores in theirs.values())
            print(f"{name}: our KL is {ratio:.3f} of llm-compressor's best (target: at most {target})")
            met &= ratio <= target
    print(
        tabulate(table, ["scheme", "by", "KL", "perplexity", "file, MB", "runs on"], "github", floatfmt=".5g")
    )
    return met


def check_exports(case: Case, session: Session, rows: dict[str, Measurement]) -> bool:
    """Each must be within 0.5% of its row's perplexity and 10% of its KL, or within bfloat16's own noise."""
    base = case.trial(method="base")[0]
    original = str(fetch_model(base.model))
    loads = [(name, "bfloat16") for name in rows]
    loads += [(name, "float32") for name, row in rows.items() if "transformers" in (row.runs_on or [])]
    with tempfile.TemporaryDirectory() as scratch:
        job, sizes = Path(scratch, "job.json"), {}
        for name, row in rows.items():
            trial, _, data = case.trial(**ROWS[name][0])
            folder, stored = Path(scratch, name), dataclasses.asdict(row)
            export_trial(
                trial, stored, None, lambda data=data: data, folder, "compressed-tensors", case.device
            )
            sizes[name] = sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e6
        windows = make_evaluator(base, session.load(base), case.data).windows.tolist()
        models = [(original, "bfloat16"), *((str(Path(scratch, name)), dtype) for name, dtype in loads)]
        job.write_text(json.dumps({"original": original, "windows": windows, "models": models}))
        command = [sys.executable, "-P", Path(__file__).parents[1] / "tests/plain_scores.py", job]
        noise, *found = json.loads(subprocess.check_output(command).splitlines()[-1])
    table, met = [], True
    for (name, dtype), scores in zip(loads, found, strict=True):
        row = rows[name]
        perplexity, kl = (
            scores["perplexity"] / row.perplexity - 1,
            scores["kl_divergence"] - row.kl_divergence,
        )
        near = abs(perplexity) <= 0.005 and abs(kl) <= max(0.1 * row.kl_divergence, noise["kl_divergence"])
        met &= near
        share = f"{kl / row.kl_divergence:+.2%}"
        table.append([name, dtype, f"{perplexity:+.3%}", f"{kl:+.5f}", share, sizes[name], near])
    print(f"The original in bfloat16 has a KL of {noise['kl_divergence']:.5f}.")
    columns = ["export", "loaded in", "perplexity", "KL", "of the row's", "file, MB", "met"]
    print(tabulate(table, columns, "github"))
    return met


def main() -> bool:
    arguments = parser(__doc__)
    arguments.add_argument("--peer", type=Path)
    arguments.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    arguments.add_argument("--export", action="store_true")
    options = arguments.parse_args()
    case = Case(options, 4096)
    session, rows = Session(case.device), {}
    base = session.run(*case.trial(method="base"))
    for name in options.rows:
        row = rows[name] = session.run(*case.trial(**ROWS[name][0]))
        if row.status != "ok":
            sys.exit(f"{name} is {row.status}: {row.error}")
        print(
            f"{name}: KL {row.kl_divergence:.5g}; by position {row.position_kl}", file=sys.stderr, flush=True
        )
    print(f"{options.model} on {session.device_name}, {torch.get_num_threads()} threads")
    met = compare(rows, peer_scores(options.peer, base))
    return (not options.export or check_exports(case, session, rows)) and met


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
