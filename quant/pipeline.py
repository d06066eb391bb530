"""Taking a model's layers through a method, one at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from quant import kernels
from quant.calibration import statistics
from quant.calibration.sensitivity import allocate, sensitivities
from quant.calibration.shelf import shelved
from quant.data.corpus import evenly_spaced
from quant.layers import Layer
from quant.measurement import LayerError
from quant.methods.comb import Comb, fit_together
from quant.methods.contract import Job, Method
from quant.metrics.memory import held_bytes
from quant.packed import PackedWeight
from quant.rounding import output_error
from quant.stored import StoredWeight
from quant.swap import install, place, shallow_copy

_HARM_ROWS = 64


@dataclass(frozen=True)
class Original:
    """An unquantized model, and where and in what type its copies run."""

    model: nn.Module
    held_dtype: torch.dtype
    dtype: torch.dtype
    device: torch.device

    def weight(self, layer: Layer) -> Tensor:
        """A layer's matrix in float32 on the device."""
        return layer.matrix(self.model).to(self.device).float().contiguous()

    def copy(
        self, weights: dict[Layer, StoredWeight] | None = None, dtype: torch.dtype | None = None
    ) -> nn.Module:
        """A model on the device with these weights in place of their layers, which never get there."""
        model = shallow_copy(self.model)
        install(model, weights or {})
        return place(model, self.device, dtype or self.dtype, self.held_dtype)


@dataclass(frozen=True)
class Calibration:
    """The model's inputs on calibration data."""

    batches: statistics.Batches
    key: str | None = None
    """Names the model, layers and data, so that statistics are shared through the node's disk."""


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
    original: Original, layers: Sequence[Layer], method: Method, calibration: Calibration | None = None
) -> Quantized:
    """Without calibration, the device holds one unquantized layer at a time; with it, the model too."""
    method.prepare(layers)
    result = Quantized(method)
    widths: dict[Layer, int] = {}

    def store(layer: Layer, target: Tensor | None = None, hessian: Tensor | None = None) -> Tensor:
        weight = original.weight(layer)
        norm = torch.linalg.vector_norm(weight, dim=1).double().square().sum().item()
        if not math.isfinite(norm):
            raise FloatingPointError(f"the weights of {layer.name} are not finite")
        bits = widths.get(layer) or method.config.bits or 0
        stored = method.quantize(Job(layer, weight if target is None else target, bits, hessian))
        restored = kernels.restore(stored) if isinstance(stored, PackedWeight) else stored.restore()
        error = torch.linalg.vector_norm(restored - weight, dim=1).double().square().sum().item()
        result.weights[layer], result.errors[layer] = stored, error / norm if norm else error
        return restored

    if calibration is None:
        if isinstance(method, Comb) and not method.fitted:
            fit_together([method], layers, original.weight)
        for layer in layers:
            store(layer)
        return result

    if method.config.target_bits is not None:
        widths |= _widths(original, layers, method, calibration, method.config.target_bits)
    if method.config.sequential:
        statistics.quantize_in_sequence(original.copy(), layers, calibration.batches, store)
    else:
        for group, hessian in hessians(original, layers, calibration):
            for layer in group:
                store(layer, None, hessian)
    result.weights = {layer: result.weights[layer] for layer in layers}
    return result


def hessians(original: Original, layers: Sequence[Layer], calibration: Calibration) -> statistics.Hessians:
    """The unquantized model's Hessians, gathered once per node where the calibration has a key."""
    return _shared(
        "hessians",
        original,
        layers,
        calibration,
        lambda model: statistics.hessians(model, layers, calibration.batches),
    )


def _shared(
    name: str,
    original: Original,
    layers: Sequence[Layer],
    calibration: Calibration,
    gather: Callable[[nn.Module], statistics.Hessians],
) -> statistics.Hessians:
    if calibration.key is None:
        return gather(original.copy())
    return shelved(f"{calibration.key}-{name}", layers, original.device, lambda: gather(original.copy()))


def _widths(
    original: Original, layers: Sequence[Layer], method: Method, calibration: Calibration, target_bits: float
) -> dict[Layer, int]:
    """Quantizes a sample of each layer's rows, and weighs the output error by the rows' sensitivity."""
    found = _shared(
        f"fisher{method.seed}",
        original,
        layers,
        calibration,
        lambda model: sensitivities(model, layers, calibration.batches, method.seed),
    )
    fisher = {group[0]: value for group, value in found}
    bits = min(8, round(target_bits))
    harm, overhead = {}, {}
    for group, hessian in hessians(original, layers, calibration):
        for layer in group:
            weight = original.weight(layer)
            sample = weight[evenly_spaced(layer.rows, _HARM_ROWS)]
            stored = method.quantize(Job(layer, sample, bits, hessian))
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
