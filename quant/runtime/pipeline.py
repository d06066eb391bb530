"""Taking a model's layers through a method, one at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from quant.algorithms.calibration.reach import named
from quant.algorithms.calibration.shared import Calibration
from quant.algorithms.folding import Folds
from quant.algorithms.gptq import HessianFactor
from quant.algorithms.tuning import Tuned, tune
from quant.config.measurement import LayerError
from quant.formats import kernels
from quant.formats.packed import PackedWeight
from quant.methods.contract import Job, Method
from quant.methods.steps.activations import check_cache, with_activations
from quant.models.layers import Layer
from quant.models.memory import held_bytes
from quant.models.original import Original
from quant.progress import advance, phase
from quant.stored import SIMULATED, StoredWeight


@dataclass
class Rounded:
    """The layers once their codes are chosen. Trials that differ only in `tune` are the same up to here."""

    weights: dict[Layer, StoredWeight]
    errors: dict[Layer, Tensor]
    folds: Folds
    unreached: set[Layer]


@dataclass
class Quantized:
    """The stored form of each layer, and its squared error over its squared norm."""

    method: Method
    weights: dict[Layer, StoredWeight]
    errors: dict[Layer, float]
    adjustments: dict[str, Tensor] = field(default_factory=dict)
    """What else the model needs, by name: the parameters that scales were folded into, and the KV cache's scales."""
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

    def layer_errors(self) -> list[LayerError]:
        return [
            LayerError(name=layer.name, bits=stored.bits, function=stored.function, error=self.errors[layer])
            for layer, stored in self.weights.items()
        ]


class _Fixed(StoredWeight):
    """A stored weight that tuning leaves alone."""

    def __init__(self, stored: StoredWeight) -> None:
        super().__init__(stored.rows, stored.columns, stored.bits)
        self.stored = stored

    def restore(self) -> Tensor:
        return self.stored.restore()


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
    if method.config.kv_cache != "none":
        check_cache(original.model)
    return finish_layers(
        original, _round(original, layers, method, calibration, siblings), method, calibration
    )


@torch.no_grad()
def finish_layers(
    original: Original, rounded: Rounded, method: Method, calibration: Calibration | None
) -> Quantized:
    """Tunes the scales if the method asks for it, and adds the rounding of inputs. `rounded` is left as it is."""
    original, untuned = original.adjusted(rounded.folds.parameters), None
    if method.config.tune:
        assert calibration is not None
        rounded = _tuned(original, rounded, method, calibration)
    else:
        untuned = rounded
    # The errors are read from the device together, so that no layer waits for its own.
    found = torch.stack(list(rounded.errors.values())).tolist() if rounded.errors else []
    weights, cache_scales = with_activations(original, rounded.weights, method, calibration)
    errors = dict(zip(rounded.errors, found, strict=True))
    return Quantized(method, weights, errors, rounded.folds.parameters | cache_scales, untuned)


def _round(
    original: Original,
    layers: Sequence[Layer],
    method: Method,
    calibration: Calibration | None,
    siblings: Sequence[Method],
) -> Rounded:
    scales = {} if calibration is None else method.folded_scales(original, layers, calibration)
    folds = Folds.of(original, scales, method.export_dtype)
    original = original.adjusted(folds.parameters)
    method.survey(layers, lambda layer: folds.applied(layer, original.weight(layer)))
    weights: dict[Layer, StoredWeight] = {}
    errors: dict[Layer, Tensor] = {}
    unreached: set[Layer] = set()
    room = original.stored_bytes

    def store(
        layer: Layer,
        weight: Tensor,
        target: Tensor | None = None,
        hessian: Tensor | None = None,
        factor: HessianFactor | None = None,
    ) -> Tensor:
        nonlocal room
        if not math.isfinite(original.squared_norm(layer, weight)):
            raise FloatingPointError(f"the weights of {layer.name} are not finite")
        advance(len(weights), len(layers))
        bits = method.widths.get(layer.name) or method.config.bits or 0
        folded = folds.applied(layer, weight if target is None else target)
        stored = method.quantize(Job(layer, folded, bits, *folds.statistics(layer, hessian, factor)))
        restored, errors[layer] = _restored(original, folds, layer, weight, stored)
        room -= held_bytes(stored)
        weights[layer] = stored if room >= 0 else stored.cpu()
        return restored

    def store_corrected(layer: Layer, target: Tensor, hessian: Tensor, factor: HessianFactor) -> Tensor:
        with phase("quantize"):
            return store(layer, original.weight(layer), target, hessian, factor)

    if calibration is None or not method.config.needs_hessians:
        for layer, weight in method.fitted_weights(layers, original.weight, siblings):
            store(layer, weight)
    else:
        method.allocate(original, layers, calibration)
        if method.config.sequential:
            with phase("calibration"):
                unreached = calibration.in_sequence(original, layers, store_corrected, method.config.damping)
        else:
            for group, hessian, factor in calibration.hessians(original, layers, method.config.damping):
                for layer in group:
                    store(layer, original.weight(layer), None, hessian, factor)
            unreached = calibration.unreached
        if plain := [layer for layer in layers if layer in unreached]:
            method.notes.append(
                f"Calibration never or hardly reached {named(plain)}, so each is rounded plainly."
            )
    return Rounded(
        {layer: weights[layer] for layer in layers},
        {layer: errors[layer] for layer in layers},
        folds,
        unreached,
    )


def _tuned(original: Original, rounded: Rounded, method: Method, calibration: Calibration) -> Rounded:
    given = {
        layer: _Fixed(stored) if layer in rounded.unreached else stored
        for layer, stored in rounded.weights.items()
    }
    with phase("tune"), calibration.accurate_to("float32"):
        tuned = tune(original, given, calibration.batches, method.config.tune, method.seed)
    method.notes.append(_tuning_note(tuned))
    weights, errors = dict(rounded.weights), dict(rounded.errors)
    fits = held_bytes(*weights.values()) <= original.stored_bytes
    for layer, stored in tuned.weights.items():
        if stored is not given[layer]:
            weight = original.weight(layer)
            _, errors[layer] = _restored(original, rounded.folds, layer, weight, stored.to(weight.device))
            weights[layer] = stored if fits else stored.cpu()
    return replace(rounded, weights=weights, errors=errors)


def _restored(
    original: Original, folds: Folds, layer: Layer, weight: Tensor, stored: StoredWeight
) -> tuple[Tensor, Tensor]:
    """What a stored weight amounts to in the original model, and its squared error over its squared norm."""
    restored = kernels.restore(stored) if isinstance(stored, PackedWeight) else stored.restore()
    restored = folds.undone(layer, restored)
    error = torch.linalg.vector_norm(restored - weight, dim=1).double().square().sum()
    return restored, error / (original.squared_norm(layer, weight) or 1)


def _tuning_note(tuned: Tuned) -> str:
    verdict = "" if tuned.after < tuned.before else ", so its result was discarded"
    return f"Tuning took the KL on held-out calibration windows from {tuned.before:.4g} to {tuned.after:.4g}{verdict}."
