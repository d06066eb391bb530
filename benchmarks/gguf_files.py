"""Our GGUF files against llama.cpp's own, at the same size and from the same calibration text.

For each of llama.cpp's types, `target_mb` is set to the size of its file. Our trial is exported, and both files are
read back with the gguf package and scored by a plain loop: on the test text, and on `pydoc` as a second kind of text.
The exit status is 1 if a target is missed, or if a row does not agree with its file.
"""

import argparse
import dataclasses
import os
import sys
import tempfile
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks import llama_cpp, real
from quant.config import DatasetConfig
from quant.config.hardware import cache_dir
from quant.data import load_data
from quant.export.trial import export_trial
from quant.runtime.session import Session

# The most that our KL may be, as a share of llama.cpp's.
TARGETS = {real.SMOL: 0.5, "distilbert/distilgpt2": 0.25, "HuggingFaceTB/SmolLM2-360M": 0.5}
_HEADERS = [
    "MB",
    "their KL",
    "our KL",
    "ratio",
    "pydoc: theirs",
    "ours",
    "ratio",
    "their s",
    "our s",
    "row's KL off by",
]


def compare(options: argparse.Namespace, model: str) -> bool:
    case = real.Case(argparse.Namespace(**vars(options) | {"model": model}), llama_cpp.SCORED_TOKENS)
    test, other = llama_cpp.texts(options)
    calibration, scored = llama_cpp.calibration_windows(model, other), llama_cpp.scored_windows(model, test)
    pydoc = load_data(DatasetConfig(name="pydoc", path="pydoc")).text  # type: ignore[union-attr]
    second = llama_cpp.scored_windows(model, pydoc)[: options.second_windows]
    session, original, table, met = Session(case.device), llama_cpp.original_model(model), [], True
    for name in options.type:
        peer = llama_cpp.measure_peer(model, name, calibration, scored, options.cache)
        trial, data, text = case.trial(method="gguf", target_mb=peer.size_mb, tune=options.tune)
        row = session.run(trial, data, text)
        assert row.status == "ok" and row.kl_divergence, row.error
        with tempfile.TemporaryDirectory() as folder:
            export_trial(
                trial,
                dataclasses.asdict(row),
                None,
                lambda text=text: text,
                Path(folder),
                "gguf",
                case.device,
            )
            (file,) = Path(folder).glob("*.gguf")
            assert file.stat().st_size / 1e6 == row.file_size_mb <= peer.size_mb
            ours = llama_cpp.read_back(file, model)
        kl = llama_cpp.score(original, ours, scored).kl
        theirs_second, ours_second = (
            llama_cpp.score(original, each, second).kl
            for each in (llama_cpp.read_back(peer.path, model), ours)
        )
        off = abs(row.kl_divergence / kl - 1)
        met &= kl <= TARGETS.get(model, 1.0) * peer.kl and off <= 0.02
        table.append(
            [
                *(name, row.file_size_mb, peer.kl, kl, kl / peer.kl),
                *(theirs_second, ours_second, ours_second / theirs_second),
                *(peer.imatrix_s + peer.quantize_s, row.quantize_s, off),
            ]
        )
        print(f"{name}: KL {kl:.4f} against {peer.kl:.4f}. {row.notes}", flush=True)
    print(f"\n{model} (target: a ratio of at most {TARGETS.get(model)})")
    print(tabulate(table, ["at the size of", *_HEADERS], floatfmt=".4g"), flush=True)
    return met


def main() -> None:
    parser = real.parser(__doc__, list(TARGETS))
    parser.add_argument("--type", nargs="+", default=["IQ4_NL", "Q4_K_M"])
    parser.add_argument("--tune", type=int, default=0)
    parser.add_argument("--second-windows", type=int, default=4, help="windows of pydoc")
    parser.add_argument("--cache", type=Path, default=cache_dir() / "llama-cpp", help="for llama.cpp's files")
    options = parser.parse_args()
    print(f"{torch.get_num_threads()} threads. Our first time for a model includes its statistics.")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["QUANTSWEEP_CACHE"] = scratch
        met = [compare(options, model) for model in options.model]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
