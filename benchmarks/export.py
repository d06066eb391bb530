"""Whether an export is the model that was measured: its perplexity in a new process, and its size.

    python -m benchmarks.export wikitext-2/test.parquet wikitext-2/validation.parquet WORK_FOLDER

It sweeps SmolLM2-135M, exports each row in each format that can hold it, and scores each export
with a plain transformers loop. The exit status is 1 if a perplexity is 0.1% off, or a packed folder 2%.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from tabulate import tabulate

from orchestrator import SweepSpec, load_results, run_sweep

WINDOW, TOKENS = 512, 2048
METHODS = [
    {"method": "gptq", "bits": 4, "group_size": 64, "symmetric": False},
    {"method": "comb", "bits": 4, "function": "asinh", "weighted": True, "column_scales": True},
    {"method": "ao_woq", "bits": 4},
]
SCORE = f"""
import sys, pandas, torch, transformers
folder, format, text = sys.argv[1:]
if format == "packed":
    from quant import load_quantized
    model = load_quantized(folder)
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert "quant" not in sys.modules
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
ids = tokenizer("\\n\\n".join(pandas.read_parquet(text).text)).input_ids
with torch.no_grad():
    windows = torch.tensor(ids[:{TOKENS}]).view(-1, 1, {WINDOW})
    print(torch.stack([model(window, labels=window).loss for window in windows]).mean().exp().item())
"""


def python(*arguments: object) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode or "warning:" in done.stderr:
        sys.exit(done.stderr)
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("text", "calibration", "work"):
        parser.add_argument(name, type=lambda value: Path(value).resolve())
    args = parser.parse_args()
    results = args.work / "results"
    spec = {
        "models": ["HuggingFaceTB/SmolLM2-135M"],
        "datasets": [str(args.text)],
        "calibration": {"path": str(args.calibration), "windows": 4},
        "eval": {"window": WINDOW, "max_tokens": TOKENS},
        "methods": METHODS,
    }
    run_sweep(SweepSpec.from_dict(spec), results=results, in_process=True)

    table, met = [], True
    for row in load_results(results).query("method != 'base'").itertuples():
        for format in ["packed", "hf", *(["compressed-tensors"] if row.method == "gptq" else [])]:
            shutil.rmtree(out := args.work / f"export-{row.trial_id}-{format}", ignore_errors=True)
            python(
                "-m",
                "orchestrator.cli",
                "export",
                row.trial_id,
                out,
                "--format",
                format,
                "--results",
                results,
            )
            change = float(python("-c", SCORE, out, format, args.text)) / row.perplexity - 1
            size = sum(path.stat().st_size for path in out.iterdir()) / 1e6
            table.append([row.method, format, row.perplexity, f"{change:+.4%}", row.model_size_mb, size])
            met &= abs(change) <= 1e-3 and (format != "packed" or abs(size / row.model_size_mb - 1) <= 0.02)
            print(*table[-1], file=sys.stderr, flush=True)
    print(
        tabulate(table, ["method", "format", "row's perplexity", "export's", "model_size_mb", "folder, MB"])
    )
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
