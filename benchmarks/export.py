"""Whether an export is the model that was measured: its perplexity in a new process, and its size.

It sweeps SmolLM2-135M, exports each row in each format that can hold it, and scores each export
with a plain transformers loop. The exit status is 1 if a perplexity is 0.1% off, or a packed folder 2%.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.real import Case, parser
from orchestrator import run_sweep

WINDOW, TOKENS = 512, 2048
METHODS = [
    {"method": "gptq", "bits": 4, "group_size": 64, "symmetric": False},
    {"method": "comb", "bits": 4, "function": "asinh", "weighted": True, "column_scales": True},
    {"method": "ao_woq", "bits": 4},
]
SCORE = f"""
import sys, torch, transformers
folder, format, text = sys.argv[1:]
if format == "packed":
    from quant import load_quantized
    model = load_quantized(folder)
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert "quant" not in sys.modules
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
ids = tokenizer(open(text, encoding="utf-8", newline="").read()).input_ids
with torch.no_grad():
    windows = torch.tensor(ids[:{TOKENS}]).view(-1, 1, {WINDOW})
    print(torch.stack([model(window, labels=window).loss for window in windows]).mean().exp().item())
"""


def python(*arguments: object) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode or "warning:" in done.stderr:
        sys.exit(done.stderr)
    return done.stdout


def measure(case: Case, work: Path) -> list[list[Any]]:
    """For each export: its method and format, the row's perplexity, the change in it, and the two sizes."""
    results, text = work / "results", work / "text.txt"
    text.write_bytes(case.data.text.encode())
    spec = {
        "models": [case.model.path],
        "datasets": [case.dataset.path],
        "calibration": {"path": case.source.path, "windows": 4},
        "eval": {"window": WINDOW, "max_tokens": TOKENS},
        "methods": METHODS,
        "resources": {"device": "cpu"},
    }
    table = []
    for row in run_sweep(spec, results, in_process=True).query("method != 'base'").itertuples():
        for format in ["packed", "hf", *(["compressed-tensors"] if row.method == "gptq" else [])]:
            out = work / f"{row.trial_id}-{format}"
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
            change = float(python("-c", SCORE, out, format, text)) / row.perplexity - 1
            size = sum(path.stat().st_size for path in out.glob("*.safetensors")) / 1e6
            table.append([row.method, format, row.perplexity, change, row.file_size_mb, size])
            print(*table[-1], file=sys.stderr, flush=True)
    return table


def main() -> None:
    case = Case(parser(__doc__).parse_args(), TOKENS)
    with tempfile.TemporaryDirectory() as name:
        table = measure(case, Path(name))
    headers = ["method", "format", "row's perplexity", "export's", "file_size_mb", "weights, MB"]
    print(tabulate(table, headers, floatfmt=["", "", ".4f", "+.4%", ".1f", ".1f"]))
    for method, format, _, change, held, size in table:
        if abs(change) > 1e-3 or (
            format == ("compressed-tensors" if method == "gptq" else "packed") and abs(size / held - 1) > 0.02
        ):
            sys.exit(f"{method} as {format} misses its target")


if __name__ == "__main__":
    main()
