"""Takes a model through the steps of a trial: transform, allocate, round and refine."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from quant.algorithms.calibration.sensitivity import summed_tokens
from quant.algorithms.calibration.shared import Calibration
from quant.config.measurement import LayerError
from quant.config.trial import Trial
from quant.methods.codebook import CodebookMethod
from quant.methods.contract import Method
from quant.methods.steps.activations import check_cache, round_activations
from quant.methods.steps.folding import smooth
from quant.methods.steps.harms import harms
from quant.methods.steps.reallocation import measure_harms
from quant.methods.steps.rotation import rotate
from quant.methods.steps.rounding import round_layers
from quant.methods.steps.tuning import tune_scales
from quant.methods.steps.widths import allocate_widths
from quant.methods.work import Rounded, Step, Work, weights_name
from quant.models.layers import Layer
from quant.models.original import Original
from quant.stored import SIMULATED, StoredWeight


@dataclass
class Quantized:
    """The stored form of each layer, and its squared error over its squared norm."""

    method: Method
    weights: dict[Layer, StoredWeight]
    errors: dict[Layer, float]
    adjustments: dict[str, Tensor] = field(default_factory=dict)
    """As in `Rounded`."""
    untuned: Rounded | None = None
    """Unless it is tuned, the same weights in the form that `finish_layers` can tune."""

    @property
    def simulated(self) -> bool:
        """Whether our time for it would say nothing of the runtime that serves it."""
        weights = self.weights.values()
        return self.method.config.kv_cache != "none" or any(stored.kernel == SIMULATED for stored in weights)

    def model(self, original: Original) -> nn.Module:
        """The quantized copy of the model."""
        return self.method.finish(
            original.adjusted(self.adjustments).copy(self.weights, self.method.compute_dtype)
        )

    def name(self, trial: Trial) -> str | None:
        """What a crew knows the quantized copy by."""
        return weights_name(trial.trial_id, self.errors, self.adjustments)

    def layer_errors(self) -> list[LayerError]:
        return [
            LayerError(name=layer.name, bits=stored.bits, function=stored.function, error=self.errors[layer])
            for layer, stored in self.weights.items()
        ]


def _survey(method: Method, work: Work) -> None:
    method.survey(work.layers, work.transformed)


def _run(method: Method, work: Work, *steps: Step) -> None:
    for step in steps:
        step(method, work)


def _allocate(method: Method, work: Work) -> None:
    """Under `reallocate`, a budget is spent a second time, by what the first allocation was measured to cost."""
    notes = [*method.notes]
    _run(method, work, allocate_widths, *method.allocate_steps)
    if method.config.reallocate and work.expected:
        measure_harms(method, work)
        method.notes, method.widths, method.types = notes, {}, {}
        _run(method, work, allocate_widths, *method.allocate_steps)


@torch.no_grad()
def quantize_layers(
    original: Original,
    layers: Sequence[Layer],
    method: Method,
    calibration: Calibration | None = None,
    siblings: Sequence[Method] = (),
) -> Quantized:
    """Quantizes each layer. The `siblings` share this method's fit, and keep theirs for their own trials."""
    method.prepare(layers)
    streams = 1 + method.config.sequential
    original = original.working_on(layers, streams * calibration.tokens if calibration else 0)
    work = Work(
        original=original, layers=layers, calibration=calibration or Calibration([]), siblings=siblings
    )
    _run(method, work, check_cache, rotate, smooth, *method.transform_steps)
    _run(method, work, _survey, _allocate)
    _run(method, work, round_layers, *method.refine_steps)
    return finish_layers(original, work, method, calibration)


@torch.no_grad()
def finish_layers(
    original: Original, rounded: Rounded, method: Method, calibration: Calibration | None
) -> Quantized:
    """The last steps, in which alone a tuned trial differs from the untuned one. `rounded` is left as it is."""
    data = calibration or Calibration([])
    work = Work(**vars(rounded.copy()), original=original, layers=list(rounded.weights), calibration=data)
    _run(method, work, tune_scales, round_activations)
    # The errors are read from the device together, so that no layer waits for its own.
    found = torch.stack(list(work.errors.values())).tolist() if work.errors else []
    errors = dict(zip(work.errors, found, strict=True))
    return Quantized(
        method, work.weights, errors, work.adjustments, None if method.config.tune else rounded.copy()
    )


@torch.no_grad()
def forecast_layers(
    original: Original, layers: Sequence[Layer], method: Method, calibration: Calibration
) -> tuple[Quantized, float] | None:
    """Without quantizing: blank weights in the formats that will be chosen, and an estimate of the KL.

    Transforms, refinements, `sequential` and `reallocate` are left out, since they change all formats about alike.
    A search quantizes every trial for which this is None.
    """
    method.prepare(layers)
    if not isinstance(method, CodebookMethod) or not method.rounds_by_gptq:
        return None
    if method.config.column_scales or method.config.rotate or method.config.activations != "none":
        return None
    work = Work(original=original, layers=layers, calibration=calibration)
    _run(method, work, _survey, allocate_widths, *method.allocate_steps)
    table, weights, total = harms(method, work), {}, 0.0
    for layer in layers:
        format = method.chosen_format(layer)
        weights[layer] = method.blank(layer, format)
        total += table[layer][format] if format else 0.0
    return Quantized(method, weights, {}), total / 2 / summed_tokens(calibration.batches)
