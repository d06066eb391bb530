"""Warm trials and 4-bit decoding on a random model with Llama-3-8B's shapes, against a bare forward pass.

It needs one GPU of 80 GB and 20 GB of disk, and neither Ray nor a network. `--tiny` runs the same steps on a tiny
model on the CPU, where the targets do not apply. The exit status is 1 if a target is missed.
"""

import argparse
import gc
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from tabulate import tabulate
from transformers import AutoModelForCausalLM

from benchmarks.decode import decoding_ms, report_decoding
from benchmarks.random_llama import SHAPES, TARGETS, RandomLlama, bare_pass, build
from quant.config.measurement import Measurement
from quant.metrics.latency import timed
from quant.models.loading import silence_libraries
from quant.runtime.session import Session

_PHASES = ("calibration_s", "quantize_s", "eval_s", "probe_s")


def trials(case: RandomLlama, bare_s: float) -> bool:
    session = Session(case.device)

    def run(settings: dict[str, object], max_tokens: int | None = None) -> tuple[Measurement, float]:
        start = time.perf_counter()
        row = session.run(*case.trial(settings, max_tokens))
        if row.status != "ok":
            sys.exit(f"{settings} is {row.status}: {row.error}")
        return row, time.perf_counter() - start

    print(
        f"base on a cold worker, with loading and the reference: {run({'method': 'base'})[1]:.1f} s",
        flush=True,
    )
    table, met = [], True
    for name, (settings, target) in TARGETS.items():
        # A short trial compiles the kernels and gathers the statistics, as a worker's first one does.
        first_s = run(settings, 2 * case.window)[1]
        row, seconds = run(settings)
        met &= seconds <= target * bare_s
        verdict = f"≤ {target}: {'met' if seconds <= target * bare_s else 'MISSED'}"
        table.append(
            [name, first_s, seconds, *(getattr(row, phase) for phase in _PHASES), seconds / bare_s, verdict]
        )
        print(f"{name}: {seconds:.1f} s", flush=True)
    print(
        tabulate(
            table,
            ["", "warm-up, s", "trial, s", *_PHASES, "bare passes", "target"],
            floatfmt=".2f",
            missingval="-",
        )
    )
    return met


def main(arguments: list[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args(arguments).tiny
    if not tiny and not torch.cuda.is_available():
        print("There is no CUDA device, so this runs as with --tiny.")
        tiny = True
    size, device, tokens, window = ("tiny", "cpu", 512, 64) if tiny else ("8B", "cuda", 300_000, 2048)
    silence_libraries()
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["QUANTSWEEP_CACHE"] = f"{scratch}/cache"
        os.environ["QUANTSWEEP_WEIGHTS_GB"] = "0"  # or a trial would find its tensors rounded by its warm-up
        build(SHAPES[size], device).save_pretrained(folder := Path(scratch, "model"))
        case = RandomLlama(folder, tokens, window, device)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
        windows = case.windows.to(device)
        bare_pass(model, windows[:4])
        bare_s = timed(lambda: bare_pass(model, windows), windows.device) / 1000
        name = "the CPU" if tiny else torch.cuda.get_device_name()
        print(f"{name}, {windows.numel():,} tokens: a bare forward pass takes {bare_s:.2f} s", flush=True)
        with torch.no_grad():
            decoding_met = report_decoding(decoding_ms(model, rounds=1))
        model = None
        gc.collect()
        torch.cuda.empty_cache()  # a session takes the memory that is free when it starts
        trials_met = trials(case, bare_s)
    print(f"The benchmark took {time.perf_counter() - started:.0f} s.")
    return tiny or (decoding_met and trials_met)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
