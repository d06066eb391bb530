"""The most that `auto` holds of a GPU at high effort, counted on meta tensors at Llama-3's shapes.

It validates Q4_K_M, and then tunes and scores it as a finalist, with a `tune_batch` of 4.
One block is run, and stands for all. The caches on the
GPU are taken to be full, and so is the disk, so that statistics are gathered while the weights are rounded. Forecasts
and writing text are not counted.
The peaks are of live tensors. A worker leaves 8% of the card for the allocator's gaps and CUDA's own needs.
"""

import argparse
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from tabulate import tabulate
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from benchmarks.costs import WINDOW, counted_worker
from benchmarks.random_llama import SHAPES
from orchestrator.auto.effort import EFFORTS
from quant.algorithms import gptq
from quant.algorithms.calibration import moments, sensitivity
from quant.algorithms.fitting import least_squares
from quant.config import CalibrationConfig
from quant.data import TextData
from quant.methods.steps import tuning
from quant.methods.steps.distillation import Teacher
from quant.methods.work import Work
from quant.models import head, original, streaming
from quant.models.footprint import TUNED_NUMBER_BYTES, USABLE_SHARE, Footprint
from quant.models.memory import held_bytes

CARDS = {"T4": 15.7, "24": 24.0, "40": 40.0, "80": 80.0}
CASES = [*(("8B", card) for card in CARDS), ("70B", "80")]
CANDIDATE: dict[str, Any] = {"method": "gguf", "type": "Q4_K_M", "fold_scales": True}


class Peaks(NamedTuple):
    """In bytes. The first is what a worker allows itself."""

    budget: float
    candidate: float
    finalist: float
    streamed: bool


class _Adam:
    """Holds what Adam does from its second step on: two moments, and a copy that the step makes."""

    def __init__(self, others: list[Tensor], groups: list[dict[str, Any]], **_: Any) -> None:
        self.param_groups, changes = groups, [change for group in groups for change in group["params"]]
        self._held = [others.pop(), *(c.new_empty(3, *c.shape) for c in changes if not hasattr(c, "on_host"))]

    def step(self) -> None:
        pass

    zero_grad = step


@contextlib.contextmanager
def _shortened() -> Iterator[None]:
    """Leaves out the repetitions that take time and no further memory."""
    forward, start, windows = LlamaDecoderLayer.forward, tuning._Trainable.start, sensitivity._windows
    falling = itertools.count(0, -1)  # so that tuning's result is kept

    def run_some(block: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        calls = vars(block).setdefault("calls", itertools.count())
        if hidden.shape[1] >= sensitivity.MAX_TOKENS and not torch.is_grad_enabled() and next(calls) % 50:
            return torch.empty_like(hidden)
        return forward(block, hidden, *args, **kwargs)

    def one_pass(teacher: Teacher, student: Any, together: int, name: object) -> int:
        teacher.divergence(student, teacher.held_out[:together])
        return next(falling)

    def start_on_meta(weight: Any, device: Any) -> None:
        """Changes in host memory are not counted, though their gradients are."""
        if device != "cpu":
            return start(weight, device)
        with _disable_current_modes():
            start(weight, "meta")
        for change in (*weight.changes.values(), weight.common):
            change.on_host = True

    with (
        mock.patch.object(LlamaDecoderLayer, "forward", run_some),
        mock.patch.object(moments, "tokens_needed", lambda *_: 0),
        mock.patch.object(sensitivity, "_windows", lambda batches: windows(batches)[:1]),
        mock.patch.object(gptq, "BLOCK", 512),
        mock.patch.object(least_squares, "_REACHES", (1.0,)),
        mock.patch.object(tuning._Trainable, "start", start_on_meta),
        mock.patch.object(Teacher, "held_out_kl", one_pass),
    ):
        yield


@contextlib.contextmanager
def _standing_for(blocks: int) -> Iterator[None]:
    """Makes one block stand for so many. Each of its stored weights carries the others' bytes wherever it goes."""
    of, store, page, start = Footprint.of, Work.store, streaming._Pager.__call__, tuning._start
    others: list[Tensor] = []

    def deepened(*args: Any, **kwargs: Any) -> Footprint:
        one = of(*args, **kwargs)
        return replace(one, blocks=one.blocks * blocks, layer_widths=one.layer_widths * blocks, depth=blocks)

    def store_all(work: Work, layer: Any, stored: Any, *args: Any, **kwargs: Any) -> Tensor:
        if ".layers." in layer.path and not hasattr(stored, "others"):
            size = stored.rows, (blocks - 1) * held_bytes(stored) // stored.rows
            stored.register_buffer("others", torch.empty(size, dtype=torch.uint8, device="meta"))
        return store(work, layer, stored, *args, **kwargs)

    def page_one(pager: Any, block: Any, args: Any) -> None:
        left = {each: each._buffers.pop("others") for each in block.modules() if "others" in each._buffers}
        page(pager, block, args)
        for each, tensor in left.items():
            each._buffers["others"] = tensor

    def start_all(weights: Any, model: Any, student: Any, tokens: int, batch: int) -> tuple[int, bool]:
        inner = [weight for weight in weights if hasattr(weight.stored, "others")]
        state = TUNED_NUMBER_BYTES * (blocks - 1) * sum(weight.numbers for weight in inner)
        for weight in inner:
            weight.numbers *= blocks
        together, keeps = start(weights, model, student, tokens, batch)
        saved = 2 * tokens * blocks * model.footprint.hidden
        if keeps and not streaming.is_streamed(student):
            saved = model.footprint.saved_bytes(2, tokens)
        size = together * saved + state * (not hasattr(inner[0].common, "on_host"))
        others.append(torch.empty(int(size), dtype=torch.uint8, device="meta"))
        return together, keeps

    with (
        mock.patch.object(Footprint, "of", deepened),
        mock.patch.object(Work, "store", store_all),
        mock.patch.object(streaming._Pager, "__call__", page_one),
        mock.patch.object(tuning, "_start", start_all),
        mock.patch.object(torch.optim, "Adam", partial(_Adam, others)),
    ):
        yield


def peaks(size: str, card: str) -> Peaks:
    """Counts one model on one card."""
    shapes, blocks = SHAPES[size] | {"num_hidden_layers": 1}, SHAPES[size]["num_hidden_layers"]
    effort, budget = EFFORTS["high"].for_width(shapes["intermediate_size"]), USABLE_SHARE * CARDS[card] * 1e9
    reserved, raced = effort.calibration_windows, 8  # these fill the largest batch
    with (
        counted_worker(shapes, raced * WINDOW, budget) as worker,
        _shortened(),
        _standing_for(blocks),
        mock.patch.object(head, "predates_ampere", lambda _: card == "T4"),
        mock.patch.object(original, "predates_ampere", lambda _: card == "T4"),
    ):
        worker.counter.has_flash = card != "T4"
        text = worker.case.calibration = TextData(worker.case.data.text[:WINDOW] * (reserved + raced))
        trial, data, _ = worker.case.trial(CANDIDATE | {"tune": 1, "tune_batch": 4})
        trial = trial.model_copy(update={"calibration": CalibrationConfig(windows=reserved)})
        with worker.counting():
            model = (loaded := worker.session.load(trial)).original
            loaded.on_device.budget_bytes = 0
            beside = model.spare_bytes + model.resident * 2 * (blocks - 1) * model.footprint.largest_block
            worker.session.validate(trial.untuned, text, raced, text, reserved)
            candidate = worker.counter.take().peak_bytes
            row = worker.session.run(trial, data, text)
        assert row.status == "ok" and row.tune_s, row.error
        return Peaks(
            budget, beside + candidate, beside + worker.counter.take().peak_bytes, bool(row.streamed)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["8B", "70B"])
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    options = parser.parse_args()
    found = {
        (size, card): peaks(size, card)
        for size, card in CASES
        if options.size in (None, size) and card in options.cards
    }
    table = [[*case, *(size / 1e9 for size in each[:3]), each.streamed] for case, each in found.items()]
    headers = ["model", "card", "budget GB", "candidate GB", "tuned finalist GB", "streamed"]
    print(tabulate(table, headers, floatfmt=".1f"))
    if any(max(each.candidate, each.finalist) > each.budget for each in found.values()):
        raise SystemExit("a peak is over its budget")


if __name__ == "__main__":
    main()
