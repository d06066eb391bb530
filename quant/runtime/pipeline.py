"""Taking a model's layers through a method, one at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from quant.algorithms.calibration import statistics
from quant.algorithms.calibration.sensitivity import allocate
from quant.algorithms.calibration.shared import Calibration
from quant.algorithms.gptq import HessianFactor, output_error
from quant.config.measurement import LayerError
from quant.data.corpus import evenly_spaced
from quant.formats import kernels
from quant.formats.packed import PackedWeight
from quant.methods.contract import Job, Method
from quant.metrics.memory import held_bytes
from quant.models.layers import Layer
from quant.models.original import Original
from quant.progress import advance, phase
from quant.stored import StoredWeight

_HARM_ROWS = 64


@dataclass
class Quantized:
    """The stored form of each layer."""

    method: Method
    weights: dict[Layer, StoredWeight] = field(default_factory=dict)
    errors: dict[Layer, float] = field(default_factory=dict)

    def layer_errors(self) -> list[LayerError]:
        return [
            LayerError(name=layer.name, bits=stored.bits, function=stored.function, error=self.errors[layer])
            for layer, stored in self.weights.items()
        ]


@torch.no_grad()
def quantize_layers(
    original: Original,
    layers: Sequence[Layer],
    method: Method,
    calibration: Calibration | None = None,
    others: Sequence[Method] = (),
    known_widths: Mapping[str, int] | None = None,
) -> Quantized:
    """Quantizes each layer.

    The `others` are methods that share their fit with this one, and get theirs too. `known_widths` are the widths
    that `target_bits` gave each layer when the trial was measured, which are then not chosen again.
    """
    method.prepare(layers)
    widths: dict[Layer, int] = {}
    weights: dict[Layer, StoredWeight] = {}
    errors: dict[Layer, Tensor] = {}
    room = original.stored_bytes

    def store(job: Job, weight: Tensor) -> Tensor:
        nonlocal room
        if not math.isfinite(norm := original.squared_norm(job.layer, weight)):
            raise FloatingPointError(f"the weights of {job.layer.name} are not finite")
        advance(len(weights), len(layers))
        stored = method.quantize(job)
        restored = kernels.restore(stored) if isinstance(stored, PackedWeight) else stored.restore()
        error = torch.linalg.vector_norm(restored - weight, dim=1).double().square().sum()
        room -= held_bytes(stored)
        weights[job.layer], errors[job.layer] = stored if room >= 0 else stored.cpu(), error / (norm or 1)
        return restored

    def bits(layer: Layer) -> int:
        return widths.get(layer) or method.config.bits or 0

    def store_corrected(layer: Layer, target: Tensor, hessian: Tensor, factor: HessianFactor) -> Tensor:
        with phase("quantize"):
            return store(Job(layer, target, bits(layer), hessian, factor), original.weight(layer))

    if calibration is None:
        for layer, weight in method.fitted_weights(layers, original.weight, others):
            store(Job(layer, weight, bits(layer)), weight)
    else:
        if known_widths:
            widths |= {layer: known_widths[layer.name] for layer in layers}
        elif method.config.target_bits is not None:
            widths |= _widths(original, layers, method, calibration, method.config.target_bits)
        if method.config.sequential:
            with phase("calibration"):
                statistics.quantize_in_sequence(original.copy(), layers, calibration.batches, store_corrected)
        else:
            for group, hessian, factor in calibration.hessians(original, layers):
                for layer in group:
                    weight = original.weight(layer)
                    store(Job(layer, weight, bits(layer), hessian, factor), weight)
    found = (
        torch.stack([errors[layer] for layer in layers]).tolist() if layers else []
    )  # one read for them all
    return Quantized(
        method, {layer: weights[layer] for layer in layers}, dict(zip(layers, found, strict=True))
    )


def _widths(
    original: Original, layers: Sequence[Layer], method: Method, calibration: Calibration, target_bits: float
) -> dict[Layer, int]:
    """Quantizes a sample of each layer's rows, and weighs the output error by the rows' sensitivity."""
    fisher = calibration.sensitivities(original, layers, method.seed)
    bits = min(8, round(target_bits))
    harm, overhead = {}, {}
    for group, hessian, factor in calibration.hessians(original, layers):
        for layer in group:
            weight = original.weight(layer)
            sample = weight[evenly_spaced(layer.rows, _HARM_ROWS)]
            stored = method.quantize(Job(layer, sample, bits, hessian, factor))
            assert isinstance(stored, PackedWeight)  # the catalog offers target_bits to no other
            # A row's error goes with its size, which is known for the rows outside the sample too.
            sizes = weight.square().sum(dim=1)
            relative = output_error(stored.restore() - sample, hessian).sum() / sample.square().sum().clamp(
                min=1e-30
            )
            harm[layer] = (relative * (fisher[layer] * sizes).sum()).item()
            per_layer = 0 if stored.column_scale is None else stored.column_scale.nbytes
            per_row = (held_bytes(stored) - stored.codes.nbytes - per_layer) // len(sample)
            overhead[layer] = 8 * (per_layer + per_row * layer.rows)

    def stored_bits(layer: Layer, width: int) -> int:
        return overhead[layer] + layer.rows * math.ceil(layer.columns / 8) * 8 * width

    return allocate(harm, stored_bits, target_bits)
