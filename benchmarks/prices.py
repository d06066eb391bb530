"""What each piece of `auto` takes on an H100, from running our own code for it on meta tensors under `Counter`.

A pass over the whole model is counted with one block and with two, and extended to the model's depth.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks.costs import WINDOW, CountedWorker, counted_worker
from quant.algorithms.calibration import moments, sensitivity, sources, statistics
from quant.algorithms.calibration.shared import Calibration
from quant.algorithms.folding import find_sites
from quant.config import CalibrationConfig
from quant.config.measurement import Measurement
from quant.data import TextData
from quant.methods.steps import tuning
from quant.methods.steps.distillation import Teacher
from quant.methods.work import Work
from quant.metrics import language, latency
from quant.models.layers import Layer
from quant.models.sampling import Draft, sample
from quant.runtime.answering import _restored
from quant.runtime.quantizer import calibration_of, quantize_trial

SCORED_TOKENS = 8 * WINDOW
HELD_TOGETHER = 4  # the held-out windows of a pass of tuning
_CALIBRATION_WINDOWS = 2  # one is held out
Prices = dict[str, float]
"""Seconds. A name with a colon is of one layer, and one that starts with `block` is of one block."""


def kind_of(layer: Layer) -> str:
    return layer.path.rpartition(".")[2]


def prices(shapes: dict[str, int], entry: dict[str, Any], documents: int, prompts: int) -> Prices:
    """For a candidate, in batches of so many written documents and replies."""
    one, two = (_counted(shapes | {"num_hidden_layers": n}, entry, documents, prompts) for n in (1, 2))
    more = shapes["num_hidden_layers"] - 1
    return {
        name: seconds + more * (two[name] - seconds) * (":" not in name and not name.startswith("block"))
        for name, seconds in one.items()
    }


class _Meter:
    def __init__(self, worker: CountedWorker) -> None:
        self._counter, self.found = worker.counter, dict[str, float]()

    @contextlib.contextmanager
    def __call__(self, name: str, adding: bool = False) -> Iterator[None]:
        before = self._counter.costs.seconds
        yield
        self.found[name] = adding * self.found.get(name, 0.0) + self._counter.costs.seconds - before

    def on(self, owner: object, attribute: str, name: Callable[..., str], adding: bool = False) -> Any:
        """Meters every call of a function."""
        real = getattr(owner, attribute)

        def metered(*args: Any, **kwargs: Any) -> Any:
            with self(name(*args), adding):
                return real(*args, **kwargs)

        return mock.patch.object(owner, attribute, metered)

    @contextlib.contextmanager
    def on_layers(self) -> Iterator[None]:
        """Meters what each pass over the statistics does with each layer."""
        real_derived, real_worked_on, passes = Calibration.derived, Calibration.worked_on, ["round"]

        def derived(calibration: Calibration, about: Any, *args: Any) -> Any:
            passes.append("fold" if len(args) > 4 else about[0])
            found = real_derived(calibration, about, *args)
            passes.pop()
            return found

        def worked_on(calibration: Calibration, name: Any, work: Any, *args: Any) -> Any:
            def metered(batch: Any) -> Any:
                with self(f"{passes[-1]}:{kind_of(batch[0][0])}"):
                    return work(batch)

            return real_worked_on(calibration, name, metered, *args)

        with mock.patch.multiple(Calibration, derived=derived, worked_on=worked_on):
            yield


def _counted(shapes: dict[str, int], entry: dict[str, Any], documents: int, prompts: int) -> Prices:
    with (
        counted_worker(shapes, SCORED_TOKENS) as worker,
        mock.patch.object(moments, "tokens_needed", lambda *_: 0),
    ):
        meter, case = _Meter(worker), worker.case
        text = case.calibration = TextData(case.data.text[: _CALIBRATION_WINDOWS * WINDOW])
        trial = case.trial(entry)[0].model_copy(
            update={"calibration": CalibrationConfig(windows=_CALIBRATION_WINDOWS)}
        )
        with worker.counting(), torch.no_grad():
            loaded = worker.session.load(trial)
            original, calibration = loaded.original, calibration_of(loaded, trial, text)
            with (
                meter.on_layers(),
                meter.on(Work, "store", lambda _, layer, *rest: f"store:{kind_of(layer)}"),
            ):
                worker.session.forecast(trial, text)
                quantized = quantize_trial(loaded, trial, text)[0]
            layers, model = list(quantized.weights), quantized.model(original)
            assert calibration and quantized.untuned
            _statistics(meter, original, layers, calibration)
            with meter("reference"):
                reference = language.run_reference(
                    original.copy(), case.windows, language.Batching(SCORED_TOKENS, 1 << 28), "meta"
                )
            with meter("score"):
                loaded.score(model, reference, stop_early=False)
            with meter("noise"):
                language.noise(original, original, loaded.dtype, case.windows[:2])
            with meter("probe"), mock.patch.object(latency, "watch_peaks", lambda *_: lambda: (0, 0)):
                latency.probe(Measurement(), model, case.windows, None)
            _step(meter, "written step", original.copy(), documents, 512)
            _step(meter, "rounded written step", model, documents, 512)
            _step(meter, "reply step", original.copy(), prompts, 192)
            _step(meter, "rounded reply step", model, prompts, 192)
            with _restored(loaded, model):
                _step(meter, "restored reply step", model, prompts, 192)
            work = Work(**vars(quantized.untuned), original=original, layers=layers, calibration=calibration)
            _tuning(meter, quantized.method, work)
    return meter.found


def _statistics(meter: _Meter, original: Any, layers: list[Layer], calibration: Calibration) -> None:
    window = {"input_ids": calibration.batches[0]["input_ids"][:1]}
    inner = [layer for layer in layers if ".layers.0." in layer.path]
    with meter("sensitivity"):
        list(
            sensitivity.sensitivities(
                original.copy(), layers, [{"input_ids": window["input_ids"][:, :512]}], 0
            )
        )
    with meter("sites"):
        find_sites(original, layers, [window])
    with meter.on(statistics, "_gather", lambda *_: "block passed"):
        list(statistics.hessians(original.copy(), inner, [window], done=set(inner)))
    with meter.on(statistics, "_gather", lambda *_: "block summed"):
        list(statistics.hessians(original.copy(), inner, [window]))
    for _, hessian, held_out in statistics.hessians(original.copy(), inner, [window], [window]):
        with meter("block factored", adding=True):
            sources._packed(hessian, sources.factor_for(hessian, held_out))


def _tuning(meter: _Meter, method: Any, work: Work) -> None:
    method.config = method.config.model_copy(update={"tune": 1})
    falling = iter([1.0, 0.0])  # so that its result is kept

    def held_out_kl(teacher: Teacher, student: Any, together: int, name: object) -> float:
        with meter("held out"):
            teacher.divergence(student, [0] * HELD_TOGETHER)
        return next(falling)

    def descend(kinds: Any, batches: Any, loss_of: Any, *rest: Any) -> None:
        changes = [change for kind in kinds for group in kind.groups for change in group["params"]]
        meter.found["tuned numbers"] = sum(change.numel() for change in changes)
        with meter("gradient"):
            gradients = torch.autograd.grad(loss_of(batches[0][0]), changes, allow_unused=True)
        for change, gradient in zip(changes, gradients, strict=True):
            change.grad = gradient
        with meter("adam"):
            torch.optim.Adam(changes).step()

    with (
        mock.patch.object(Teacher, "held_out_kl", held_out_kl),
        mock.patch.object(tuning, "descend", descend),
        meter.on(tuning._Trainable, "result", lambda *_: "tuned weights", adding=True),
    ):
        tuning.tune_scales(method, work)


def _step(meter: _Meter, name: str, model: Any, batch: int, context: int) -> None:
    """One token for each of a batch, halfway through their texts."""
    marks: list[float] = []
    drafts = [Draft([0] * context, 0)] * batch
    sample(model, drafts, context + 2, (), 1 << 20, lambda: marks.append(meter._counter.costs.seconds))
    meter.found[name] = marks[1] - marks[0]
