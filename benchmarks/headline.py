"""`quantsweep auto` with its defaults against llama-quantize's Q4_K_M, under llama.cpp and on four unseen texts.

`auto` starts with an empty cache, and its CPU time and memory are those of all its processes. llama-imatrix reads the
calibration text that `auto` used. Give QUANTSWEEP_LLAMA_CPP a build with vector instructions, or the ratio of the
times flatters us. The exit status is 1 if a target is missed. A step that `--keep` already holds is not run again.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from tabulate import tabulate

from benchmarks import llama_cpp, real, unseen
from benchmarks.reference import Kl, kl_under_llama_cpp, write_reference
from benchmarks.watched import Usage, calibration_tokens, run_auto

MODEL, TYPE = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q4_K_M"
WORST, MEAN, TIME, MEMORY_GB = 0.8, 0.65, 3.0, 12.0


def references(options: argparse.Namespace, folder: Path) -> dict[str, Path]:
    """For each text, the file of the original's predictions."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama_cpp.model_folder(options.model))
    texts = unseen.unseen_windows(tokenizer, llama_cpp.texts(options)[0], options.windows, folder / "texts")
    return {
        name: llama_cpp.once(
            folder / f"{name}-{llama_cpp.short_digest(windows)}.logits",
            lambda path, windows=windows: write_reference(path, options.model, windows),
        ).path
        for name, windows in texts.items()
    }


def scores(file: Path, expected: dict[str, Path]) -> dict[str, Kl]:
    found = {}
    for name, reference in expected.items():
        kept = llama_cpp.once(
            reference.with_suffix(f".{llama_cpp.short_digest([str(file), file.stat().st_mtime_ns])}.json"),
            lambda path, reference=reference: path.write_text(
                json.dumps(kl_under_llama_cpp(file, reference, unseen.WINDOW))
            ),
        )
        found[name] = Kl(*json.loads(kept.path.read_text()))
    return found


def peer(model: str, folder: Path, type_name: str = TYPE) -> tuple[Path, float]:
    """llama.cpp's file, and the CPU seconds of llama-imatrix and llama-quantize."""
    windows = torch.tensor(calibration_tokens(folder)).view(-1, llama_cpp.WINDOW)
    matrix = llama_cpp.importance_matrix(model, windows, folder)
    file = llama_cpp.quantized_gguf(model, type_name, windows, folder)
    return file.path, matrix.seconds + file.seconds


def side_by_side(ours: dict[str, Kl], theirs: dict[str, Kl]) -> tuple[dict[str, float], list[list[object]]]:
    """Our KL over theirs on each text, and a table's row for each."""
    ratios = {name: ours[name].mean / theirs[name].mean for name in ours}
    return ratios, [
        [name, *(f"{each[name].mean:.4f} ± {each[name].stderr:.4f}" for each in (theirs, ours)), ratio]
        for name, ratio in ratios.items()
    ]


def report(ours: dict[str, Kl], theirs: dict[str, Kl], usage: Usage, their_seconds: float) -> bool:
    ratios, cells = side_by_side(ours, theirs)
    print(tabulate(cells, ["text", "llama-quantize", "auto", "ratio"], floatfmt=".2f"))
    figures = [
        ("worst ratio", max(ratios.values()), WORST),
        ("mean ratio", statistics.fmean(ratios.values()), MEAN),
        ("CPU time over theirs", usage.cpu_seconds / their_seconds, TIME),
        ("peak memory, GB", usage.peak_bytes / 1e9, MEMORY_GB),
    ]
    print(f"CPU minutes: auto {usage.cpu_seconds / 60:.1f}, llama.cpp {their_seconds / 60:.1f}")
    for name, value, target in figures:
        print(f"{name}: {value:.2f} (target: at most {target:g}){'' if value <= target else ' MISSED'}")
    return all(value <= target for _, value, target in figures)


def main() -> None:
    parser = real.parser(__doc__)
    parser.set_defaults(model=MODEL)
    parser.add_argument("--windows", type=int, default=5, help="of each text")
    parser.add_argument("--keep", type=Path, help="Work in this folder, and leave the results there.")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute() / Path(options.model).name
        usage = run_auto(options.model, folder)
        (ours,), (theirs, seconds) = (folder / "out").glob("*.gguf"), peer(options.model, folder)
        print(
            f"{options.model}: ours takes {ours.stat().st_size:,} bytes, and theirs {theirs.stat().st_size:,}"
        )
        expected = references(options, folder)
        met = report(scores(ours, expected), scores(theirs, expected), usage, seconds)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
