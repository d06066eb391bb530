"""Corrects the forecast harms by the KL that a first allocation really has. At 2 or 3 bits they no longer add up."""

import copy
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from quant.methods.contract import Method
from quant.methods.steps.distillation import Recomputed, Teacher
from quant.methods.steps.rounding import round_layers
from quant.methods.work import Work
from quant.models.layers import Layer
from quant.models.streaming import recomputed
from quant.progress import advance, phase

_DEPTHS = 6
_MOST = 3.0  # by which one kind of layer, or one depth, is corrected either way


class _Probed(Recomputed):
    """A stored weight with a further `share` of its own error, which is 0. Its gradient is what the error costs."""

    def __init__(self, work: Work, layer: Layer) -> None:
        super().__init__(work.weights[layer])
        self._exact = partial(work.transformed, layer)
        self.share = torch.zeros((), device=work.original.device, requires_grad=True)

    def restore(self) -> Tensor:
        matrix = self.stored.restore().float()
        return matrix + self.share * (matrix - self._exact())

    def restore_rows(self, index: Tensor) -> Tensor:
        rows = self.stored.restore_rows(index).float()
        return rows + self.share * (rows - self._exact()[index])


def measure_harms(method: Method, work: Work) -> None:
    """Rounds a draft in the formats that were chosen, and gives the work the `corrections` to choose them again by."""
    drafting = copy.copy(method)
    drafting.config, drafting.notes = method.config.model_copy(update={"sequential": False}), []
    draft = replace(work, **vars(work.copy()))
    round_layers(drafting, draft)
    with phase("calibration", detail="errors of a draft"), work.calibration.accurate_to("float32"):
        measured = _measured(draft)
    work.corrections = pooled(measured, work.expected)


def _measured(work: Work) -> dict[Layer, float]:
    """Each layer's share of the KL on the held-out windows, up to a common factor."""
    teacher = Teacher(work, "reallocate")
    teacher.predict(teacher.held_out)
    probes = {layer: _Probed(work, layer) for layer in work.weights}
    student = work.original.adjusted(work.adjustments).copy(probes)
    with torch.enable_grad(), recomputed(student):
        for place in teacher.held_out:
            advance(place, len(teacher.held_out))
            if (loss := teacher.divergence(student, [place])).requires_grad:
                loss.backward()
    shares = [each.share.detach() if each.share.grad is None else each.share.grad for each in probes.values()]
    return dict(zip(probes, torch.stack(shares).tolist(), strict=True))


def pooled(measured: Mapping[Layer, float], expected: Mapping[Layer, float]) -> dict[Layer, float]:
    """The ratio of the two for a layer's kind, times that for its depth. One layer's own ratio is mostly noise."""
    layers = [layer for layer in measured if expected.get(layer)]
    if not (total := sum(measured[layer] for layer in layers)) > 0:
        return {}
    usual = total / sum(expected[layer] for layer in layers)

    def ratios(keys: Mapping[Layer, Hashable]) -> dict[Layer, float]:
        pools: dict[Hashable, list[Layer]] = defaultdict(list)
        for layer, key in keys.items():
            pools[key].append(layer)
        found: dict[Layer, float] = {}
        for pool in pools.values():
            ratio = sum(measured[each] for each in pool) / sum(expected[each] for each in pool) / usual
            found |= dict.fromkeys(pool, min(_MOST, max(1 / _MOST, ratio)))
        return found

    words = {layer: layer.path.split(".") for layer in layers}
    numbers = {layer: [int(word) for word in words[layer] if word.isdecimal()] for layer in layers}
    blocks = {layer: found[0] for layer, found in numbers.items() if found}
    count = 1 + max(blocks.values(), default=0)
    kinds = ratios({layer: tuple(word for word in words[layer] if not word.isdecimal()) for layer in layers})
    depths = ratios({layer: block * _DEPTHS // count for layer, block in blocks.items()})
    return {layer: kinds[layer] * depths.get(layer, 1.0) for layer in layers}
