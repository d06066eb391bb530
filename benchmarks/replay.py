"""`auto` at high effort on one H100 and on eight, replayed on counted costs. These are estimates, and no GPU ran them.

The spec, the search, the queue, the dispatcher, the helpers and the board are the real ones. The workers sleep on a
simulated clock for the prices in `benchmarks/prices.py`, and for transfers and the disk at the rates in
`benchmarks/priced_session.py`. A candidate's KL is taken to fall fourfold with each bit, which decides how many race.
"""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file
from tabulate import tabulate

from benchmarks.costs import DEVICE_BYTES
from benchmarks.priced_session import IMPORT_S, Candidate, Machine, PricedSession
from benchmarks.prices import prices
from benchmarks.random_llama import SHAPES, RandomLlama, build
from benchmarks.simulated_ray import SimulatedRay
from orchestrator.auto.proposal import propose
from orchestrator.auto.request import Request
from orchestrator.choice.goal import Goal
from orchestrator.cluster import cluster
from orchestrator.dispatch import base, board, dispatcher, pool, worker
from orchestrator.planning import machine
from orchestrator.planning.estimate import READ_BYTES, WRITE_BYTES, guessed_pace
from orchestrator.run import RunOptions, execute
from orchestrator.run.monitor import Monitor
from quant.config import LayerSelection, MethodConfig
from quant.config.hardware import library_versions
from quant.config.trial import Trial, digest
from quant.data.mixed import MIXED
from quant.models.layers import find_layers
from quant.models.original import Original
from quant.runtime import writing
from quant.targets.gguf.description import description_of

RAY_S, CORES, HASHED_BYTES_PER_S = 10.0, 64, 1.5e9
SPEED_UP, MINUTES = 5, {"8B": 3, "70B": 30}
_PRICED = {
    "llama.cpp": {"method": "gguf", "type": "Q4_K_M", "fold_scales": True},
    "vllm": {
        "method": "awq",
        "rounding": "gptq",
        "group_size": 128,
        "target_bits": 4.2,
        "allowed_bits": "3+4+8",
    },
}
_MIXED_KL = 0.75  # of a file with a type for each tensor, against one of llama.cpp's mixes
_SESSION = "benchmarks.priced_session:PricedSession"


def node_with(gpus: int) -> machine.Node:
    cards = (machine.Gpu("H100", round(DEVICE_BYTES / 0.92)),) * gpus
    return machine.Node(
        "node", CORES, gpus, 2e12, machine=machine.Machine("node", "", library_versions(), cards)
    )


class Case:
    """One model and one runtime."""

    def __init__(self, shapes: dict[str, int], runtime: str, folder: Path) -> None:
        self.model, self._runtime, self._folder = build(shapes, "meta"), runtime, folder
        self.model.config.save_pretrained(folder / "model")
        save_file({"none": torch.zeros(1, dtype=torch.bfloat16)}, folder / "model/model.safetensors")
        RandomLlama(folder / "model", 2048, 2048, "cuda")
        self.model.name_or_path = str(folder / "model")
        self.layers = find_layers(self.model, LayerSelection(), with_ends=runtime == "llama.cpp")
        self.weights = sum(weight.numel() for weight in self.model.parameters())
        with self._summary():
            self.proposal = propose(
                self.model.name_or_path, MIXED, Request(Goal(runtime)), "high", node_with(8), local=True
            )
        self._original = Original(
            self.model, torch.bfloat16, torch.bfloat16, torch.device("meta"), DEVICE_BYTES
        )
        sizes, bits = self._original.footprint, writing.writer_bits(self._original)
        held = 2 * sizes.outside + sizes.blocks * (bits + 0.5) / 8 if bits else 2 * self.weights
        self._documents = min(
            256, int((DEVICE_BYTES - held) / 2 / writing.token_bytes(self.model.config, 2) / 1024)
        )
        self.prices = prices(shapes, _PRICED[runtime], self._documents, 64)
        if bits:
            plain = {"method": "gptq", "bits": bits, "group_size": 64}
            self.prices["rounded written step"] = prices(shapes, plain, self._documents, 64)[
                "rounded written step"
            ]
        self._candidates: dict[str, Candidate] = {}

    @contextlib.contextmanager
    def _summary(self) -> Iterator[None]:
        """The folder has no weights. Without llama.cpp's programs the usual choice is rounded on the GPU."""
        with (
            mock.patch("quant.models.sources.tensor_summary", lambda _: (self.weights, "bfloat16")),
            mock.patch("quant.targets.gguf.menu.llama_cpp_program", lambda _: None),
        ):
            yield

    def candidate(self, trial: Trial) -> Candidate:
        if trial.trial_id not in self._candidates:
            self._candidates[trial.trial_id] = self._candidate(trial.method)
        return self._candidates[trial.trial_id]

    def _candidate(self, method: MethodConfig) -> Candidate:
        limit, numbers = self.proposal.candidates.goal.max_size_mb or 0.0, self.prices["tuned numbers"]
        tensors = dict.fromkeys(self.layers, digest(method.model_dump(exclude={"tune", "tune_batch"})))
        if method.type:
            types, _ = (description := description_of(self.model)).mix(method.type, method.pure)
            size_mb = description.size(types) / 1e6
            tensors = {layer: f"{method.method} {types[f'{layer.path}.weight']}" for layer in self.layers}
        elif not (size_mb := method.target_mb or 0.0):
            sizes, group = self._original.footprint, method.group_size or 16
            bits = method.target_bits or (method.nominal_bits or 0) + 16 / group
            size_mb, numbers = (2 * sizes.outside + sizes.blocks * bits / 8) / 1e6, sizes.blocks / group
            size_mb = limit if abs(size_mb / limit - 1) < 0.01 else size_mb  # the menu has sized it exactly
        kl = 4 ** (-8e6 * size_mb / self.weights) * (_MIXED_KL if method.target_mb else 1)
        return Candidate(size_mb, kl * (0.9 if method.tune else 1), tensors, numbers)

    def replay(self, gpus: int) -> dict[str, float]:
        """The time at which each stage has ended."""
        clock, ends = SimulatedRay(), dict[str, float]()
        PricedSession.machine = Machine(
            clock,
            self.prices,
            self.layers,
            self.candidate,
            2 * self.weights,
            self.model.config.hidden_size,
            self._original.spare_bytes,
            not self._original.resident,
            self._documents,
        )
        clock.now = IMPORT_S + RAY_S

        def attempted(monitor: Monitor, task: Any, outcome: Any, again: bool) -> None:
            assert not outcome.fault, outcome.log
            ends[_stage(task.call, task.trial)] = clock.now

        with (
            tempfile.TemporaryDirectory(dir=self._folder) as results,
            self._summary(),
            _simulated(clock, gpus, attempted),
        ):
            (pick,) = execute(self.proposal.spec, RunOptions(results, session=_SESSION)).picks
        ends = dict(sorted(ends.items(), key=lambda item: item[1]))
        return {"raced": pick.raced} | ends | {"export": clock.now + self._export_s()}

    def _export_s(self) -> float:
        """It reads, writes and twice hashes the file, and runs a short text through the model and the file."""
        size = 1e6 * (self.proposal.candidates.goal.max_size_mb or 0.0)
        running = 2 * 256 * guessed_pace(self.weights, "cpu", CORES)
        return running + size * (1 / READ_BYTES + 1 / WRITE_BYTES + 2 / HASHED_BYTES_PER_S)


def _stage(call: str, trial: Trial) -> str:
    if call == "validate":
        return "tune" if trial.method.tune else "race"
    return {"check": "start", "run": "test"}.get(call, call)


@contextlib.contextmanager
def _simulated(clock: SimulatedRay, gpus: int, attempted: Any) -> Iterator[None]:
    reporting = worker._reporting
    with contextlib.ExitStack() as stack:
        for module in (base, board, dispatcher, pool, worker):
            stack.enter_context(mock.patch.multiple(module, create=True, ray=clock, time=clock))
        for owner, changes in [
            (cluster, {"local_node": lambda *_: node_with(gpus), "SESSION": _SESSION}),
            (cluster.Cluster, {"start_ray": lambda *_: None}),
            (board, {"on_this_node": lambda: None}),
            (
                worker,
                {"_reporting": lambda capture: reporting(False), "_ray_placement": _placements().__next__},
            ),
            (worker.Worker, {"locate": lambda _: "", "_fetch": lambda *_, **__: None}),
            (Monitor, {"attempted": attempted, "tick": lambda *_: None, "say": lambda *_: None}),
        ]:
            stack.enter_context(mock.patch.multiple(owner, **changes))
        stack.enter_context(mock.patch("orchestrator.report.write_reports"))
        stack.enter_context(mock.patch("torch.set_num_threads"))
        stack.enter_context(mock.patch.dict("os.environ"))
        yield


def _placements() -> Iterator[dict[str, str]]:
    return ({"gpu_id": str(number)} for number in range(1000))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", nargs="+", choices=MINUTES, default=list(MINUTES))
    parser.add_argument("--for", dest="runtimes", nargs="+", choices=_PRICED, default=list(_PRICED))
    options = parser.parse_args()
    table, misses = [], []
    for size in options.size:
        for runtime in options.runtimes:
            with tempfile.TemporaryDirectory() as folder:
                case = Case(SHAPES[size], runtime, Path(folder))
                found = {gpus: case.replay(gpus) for gpus in (1, 8)}
            table += [
                {"model": size, "runtime": runtime, "GPUs": gpus} | ends for gpus, ends in found.items()
            ]
            one, eight = (ends["export"] for ends in found.values())
            if eight > 60 * MINUTES[size] or (size == "8B" and one < SPEED_UP * eight):
                misses.append(
                    f"{size} for {runtime} takes {eight / 60:.1f} minutes, and is {one / eight:.1f} times as fast"
                )
    print("The seconds after which each stage has ended:", tabulate(table, "keys", floatfmt=".0f"), sep="\n")
    if misses:
        raise SystemExit(f"on 8 GPUs, {'; '.join(misses)}")


if __name__ == "__main__":
    main()
