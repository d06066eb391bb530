"""What a warm trial of Llama-3 asks of an 80 GB GPU, counted without one.

The seconds are an estimate from the rates in `benchmarks/counter.py`. `benchmarks.gpu` measures them.
"""

import argparse
import contextlib
import os
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
from safetensors.torch import save_file
from tabulate import tabulate

from benchmarks.counter import Costs, Counter
from benchmarks.random_llama import SHAPES, TARGETS, RandomLlama, bare_pass, build
from quant.config import disk
from quant.config.measurement import Measurement
from quant.runtime import loaded_model
from quant.runtime.session import Session

TOKENS, WINDOW = 300_000, 2048
DEVICE_BYTES = 0.92 * 84.4e9  # what a session uses of an idle H100
HOST_BYTES = 2 * 10**9


class CountedWorker:
    """A session on the meta device, whose model has the right shapes in host memory and takes none of it."""

    def __init__(self, shapes: dict[str, int], folder: Path, tokens: int) -> None:
        self.skeleton, self.host_model = build(shapes, "meta"), build(shapes, "meta")
        self.host_model._apply(lambda meta: torch.zeros((), dtype=meta.dtype).expand(meta.shape))
        self.skeleton.config.save_pretrained(folder)
        self.host_model.name_or_path = str(folder)
        save_file({"none": torch.zeros(1, dtype=torch.bfloat16)}, folder / "model.safetensors")
        self.case, self.counter = RandomLlama(folder, tokens, WINDOW, "cuda"), Counter()
        self.session = Session("meta", cache_bytes=10**12, device_bytes=DEVICE_BYTES)

    def bare_pass(self) -> Costs:
        counter = Counter()
        with counter.counting():
            bare_pass(self.skeleton, self.case.windows.to("meta"))
        return counter.take()

    def run(self, settings: dict[str, Any]) -> tuple[Measurement, Costs]:
        trial = self.case.trial(settings)
        with (
            mock.patch.object(loaded_model, "load_weights", lambda *_: (self.host_model, torch.bfloat16)),
            mock.patch.object(disk, "_SPARE_BYTES", 10**18),  # there are no values to write
            self.counter.counting(),
        ):
            row = self.session.run(*trial)
        assert row.status == "ok", row.error
        return row, self.counter.take()


@contextlib.contextmanager
def capped_memory(more_bytes: int) -> Iterator[None]:
    """On Linux, an allocation fails once this process has grown by so many bytes.

    The host's tensors here are one value, expanded. Code that copied them all would ask for the whole model's size.
    """
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux":
            before = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            limit = psutil.Process().memory_info().data + more_bytes
            if soft == resource.RLIM_INFINITY or limit < soft:
                resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
                stack.callback(resource.setrlimit, resource.RLIMIT_DATA, before)
        yield


@contextlib.contextmanager
def counted_worker(shapes: dict[str, int], tokens: int = TOKENS) -> Iterator[CountedWorker]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, QUANTSWEEP_CACHE=f"{folder}/cache", QUANTSWEEP_WEIGHTS_GB="0"),
        capped_memory(HOST_BYTES),
    ):
        yield CountedWorker(shapes, Path(folder), tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["8B", "70B"], default="8B")
    parser.add_argument("--methods", nargs="+", choices=TARGETS, default=list(TARGETS))
    options = parser.parse_args()
    with counted_worker(SHAPES[options.size]) as worker:
        found = {"bare pass": worker.bare_pass(), "base, cold": worker.run({"method": "base"})[1]}
        for name in options.methods:
            settings = TARGETS[name][0]
            if worker.case.trial(settings)[0].calibration:
                found[f"{name}, first"] = worker.run(settings)[1]
            found[name] = worker.run(settings)[1]
    bare = found["bare pass"].seconds
    table = [
        [
            *(name, costs.operations, costs.launches, costs.bytes_moved / 1e12, costs.host_reads),
            *(costs.bytes_uploaded / 1e9, costs.peak_bytes / 1e9, costs.seconds, costs.seconds / bare),
        ]
        for name, costs in found.items()
    ]
    headers = [
        "operations",
        "launches",
        "TB moved",
        "host reads",
        "GB uploaded",
        "peak GB",
        "seconds",
        "passes",
    ]
    print(tabulate(table, ["", *headers], floatfmt=".2f"))


if __name__ == "__main__":
    main()
