"""What a trial of Llama-3 or Qwen3-30B-A3B asks of an 80 GB GPU, counted without one.

The seconds are an estimate from the rates in `benchmarks/counter.py`. `benchmarks.gpu` measures them.
"""

import argparse
import contextlib
import dataclasses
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
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

from benchmarks.counter import HOST_READ_S, LAUNCH_S, Costs, Counter
from benchmarks.random_llama import SHAPES, TARGETS, RandomLlama, bare_pass, build
from quant.config import disk
from quant.config.measurement import Measurement
from quant.models.footprint import Footprint
from quant.runtime import loaded_model
from quant.runtime.session import Session

TOKENS, WINDOW = 300_000, 2048
DEVICE_BYTES = 0.92 * 84.4e9  # what a session uses of an idle H100
HOST_BYTES = 2 * 10**9
EXPERTS_TOKENS = 16384  # as many as `auto` scores


class CountedWorker:
    """A session on the meta device, whose model has the right shapes in host memory and takes none of it."""

    def __init__(self, shapes: dict[str, int], folder: Path, tokens: int, device_bytes: float) -> None:
        self.skeleton, self.host_model = build(shapes, "meta"), build(shapes, "meta")
        self.host_model._apply(lambda meta: torch.zeros((), dtype=meta.dtype).expand(meta.shape))
        self.skeleton.config.save_pretrained(folder)
        self.host_model.name_or_path = str(folder)
        save_file({"none": torch.zeros(1, dtype=torch.bfloat16)}, folder / "model.safetensors")
        self.case, self.counter = RandomLlama(folder, tokens, WINDOW, "cuda"), Counter()
        self.session = Session("meta", cache_bytes=10**12, device_bytes=device_bytes)

    def bare_pass(self) -> Costs:
        counter = Counter()
        with counter.counting():
            bare_pass(self.skeleton, self.case.windows.to("meta"))
        return counter.take()

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with (
            mock.patch.object(loaded_model, "load_weights", lambda *_: (self.host_model, torch.bfloat16)),
            mock.patch.object(disk, "_SPARE_BYTES", 10**18),  # there are no values to write
            even_routing(self.counter),
            self.counter.counting(),
        ):
            yield

    def run(self, settings: dict[str, Any]) -> tuple[Measurement, Costs]:
        trial = self.case.trial(settings)
        with self.counting():
            row = self.session.run(*trial)
        assert row.status == "ok", row.error
        return row, self.counter.take()

    def forecast(self, settings: dict[str, Any]) -> Costs:
        trial, _, calibration = self.case.trial(settings)
        with self.counting():
            assert self.session.forecast(trial, calibration)
        return self.counter.take()


@contextlib.contextmanager
def even_routing(counter: Counter) -> Iterator[None]:
    """Meta tensors cannot choose experts, so the host gives each its turn. Its work is charged to the device."""
    choose, run = qwen.Qwen3MoeTopKRouter.forward, qwen.Qwen3MoeExperts.forward

    def chosen(router: Any, tokens: torch.Tensor) -> Any:
        logits, weights, experts = choose(router, tokens)
        return logits, weights, torch.arange(experts.numel()).view(experts.shape) % router.num_experts

    def charged(module: Any, tokens: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor) -> Any:
        # For each expert it compares the number, finds the tokens, and reads the number for each matrix.
        count = len(experts.unique())
        counter.costs.operations += 2 * count
        counter.costs.host_reads += 4 * count
        counter.costs.seconds += count * (2 * LAUNCH_S + 4 * HOST_READ_S)
        return run(module, tokens, experts, weights)

    with (
        mock.patch.object(qwen.Qwen3MoeTopKRouter, "forward", chosen),
        mock.patch.object(qwen.Qwen3MoeExperts, "forward", charged),
    ):
        yield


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
def counted_worker(
    shapes: dict[str, int], tokens: int = TOKENS, device_bytes: float = DEVICE_BYTES
) -> Iterator[CountedWorker]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, QUANTSWEEP_CACHE=f"{folder}/cache", QUANTSWEEP_WEIGHTS_GB="0"),
        capped_memory(HOST_BYTES),
    ):
        yield CountedWorker(shapes, Path(folder), tokens, device_bytes)


def experts_costs(method: str) -> dict[str, Costs]:
    """Upper bounds for the first forecast and trial of a method on Qwen3-30B-A3B, which is streamed.

    They are one block's costs, with those of the embeddings and the head, times the blocks. Every expert borrows.
    """
    shapes, settings = SHAPES["30B-A3B"], TARGETS[method][0]
    blocks = shapes["num_hidden_layers"]
    with (
        counted_worker(shapes | {"num_hidden_layers": 1}, EXPERTS_TOKENS) as worker,
        mock.patch.object(Footprint, "stays", lambda *_: False),
    ):
        found = {"forecast": worker.forecast(settings), "trial": worker.run(settings)[1]}
        weights = sum(weight.numel() for weight in worker.skeleton.model.layers.parameters())
    # Each further block leaves its weights at up to 6 bits. Its sensitivities and the like take under a quarter bit.
    left = {"forecast": weights * 0.25 / 8, "trial": weights * 6.25 / 8}
    return {
        name: dataclasses.replace(
            Costs(*(blocks * value for value in dataclasses.astuple(costs))),
            peak_bytes=costs.peak_bytes + (blocks - 1) * left[name],
        )
        for name, costs in found.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["8B", "70B", "30B-A3B"], default="8B")
    parser.add_argument("--methods", nargs="+", choices=TARGETS)
    options = parser.parse_args()
    if options.size == "30B-A3B":
        found = {
            f"{method}, {name}": costs
            for method in options.methods or ["gguf", "gptq"]
            for name, costs in experts_costs(method).items()
        }
    else:
        with counted_worker(SHAPES[options.size]) as worker:
            found = {"bare pass": worker.bare_pass(), "base, cold": worker.run({"method": "base"})[1]}
            for name in options.methods or TARGETS:
                settings = TARGETS[name][0]
                if worker.case.trial(settings)[0].calibration:
                    found[f"{name}, first"] = worker.run(settings)[1]
                found[name] = worker.run(settings)[1]
    bare = found.get("bare pass")
    table = [
        [
            *(name, costs.operations, costs.launches, costs.bytes_moved / 1e12, costs.host_reads),
            *(costs.bytes_uploaded / 1e9, costs.peak_bytes / 1e9, costs.seconds),
            bare and costs.seconds / bare.seconds,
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
