"""The step that has the method quantize each layer."""

import math
from typing import Any

from torch import Tensor

from quant.algorithms.calibration.reach import named
from quant.algorithms.gptq import HessianFactor
from quant.methods.contract import Job, Method
from quant.methods.work import Work
from quant.models.layers import Layer
from quant.progress import advance, phase


def round_layers(method: Method, work: Work) -> None:
    """Goes through the layers without statistics, with those of the original, or in sequence."""
    original, layers, calibration, config = work.original, work.layers, work.calibration, method.config

    def store(layer: Layer, weight: Tensor, target: Tensor, *statistics: Any) -> Tensor:
        if not math.isfinite(original.squared_norm(layer, weight)):
            raise FloatingPointError(f"the weights of {layer.name} are not finite")
        advance(len(work.weights), len(layers))
        for transform in work.transforms if statistics else ():
            statistics = transform.statistics(layer, *statistics)
        bits = method.widths.get(layer.name) or config.bits or 0
        return work.store(layer, method.quantize(Job(layer, target, bits, *statistics)), weight)

    def store_corrected(layer: Layer, target: Tensor, hessian: Tensor, factor: HessianFactor) -> Tensor:
        with phase("quantize"):
            return store(layer, original.weight(layer), work.transformed(layer, target), hessian, factor)

    if not calibration.batches or not config.needs_hessians:
        for layer, target in method.fitted_weights(layers, work.transformed, work.siblings):
            store(layer, original.weight(layer) if work.transforms else target, target)
    elif config.sequential:
        with phase("calibration"):
            work.unreached = calibration.in_sequence(original, layers, store_corrected, config.damping)
    else:
        for layer, found in work.hessians(config.damping):
            weight = original.weight(layer)
            store(layer, weight, work.transformed(layer, weight), found.hessian, found.factor)
        work.unreached = calibration.unreached
    if plain := [layer for layer in layers if layer in work.unreached]:
        method.notes.append(
            f"Calibration never or hardly reached {named(plain)}, so each is rounded plainly."
        )
    work.weights = {layer: work.weights[layer] for layer in layers}
