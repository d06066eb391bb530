"""The step that has the method quantize each layer."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from quant.algorithms.calibration.reach import Reach, named
from quant.algorithms.calibration.sequential import Target
from quant.algorithms.calibration.sources import Batch
from quant.crew import in_crew
from quant.methods.contract import Job, Method
from quant.methods.steps.rounded_cache import RoundedCache, rounded_cache
from quant.methods.work import Work
from quant.models.layers import Layer
from quant.progress import advance, phase


def round_layers(method: Method, work: Work) -> None:
    """Goes through the layers without statistics, with those of the original, or in sequence."""
    original, layers, calibration, config = work.original, work.layers, work.calibration, method.config

    def job_of(weight: Tensor, layer: Layer, target: Tensor, *statistics: Any) -> Job:
        if not math.isfinite(original.squared_norm(layer, weight)):
            raise FloatingPointError(f"the weights of {layer.name} are not finite")
        for transform in work.transforms if statistics else ():
            statistics = transform.statistics(layer, *statistics)
        return Job(layer, target, method.bits_of(layer), *statistics)

    def store(
        targets: Sequence[Target], weights: Sequence[Tensor], cache: RoundedCache | None = None
    ) -> list[Tensor]:
        jobs = [
            job_of(weight, layer, work.transformed(layer, matrix), hessian, factor)
            for weight, (layer, matrix, hessian, factor) in zip(weights, targets, strict=True)
        ]
        found = zip(jobs, (cache or method).quantize_together(jobs), weights, strict=True)
        return [work.store(job.layer, stored, weight) for job, stored, weight in found]

    def store_corrected(targets: Sequence[Target]) -> list[Tensor]:
        with phase("quantize", len(work.weights), len(layers)):
            return store(targets, [original.weight(each.layer) for each in targets])

    def round_batch(cache: RoundedCache | None, batch: Batch) -> None:
        # Another worker may have rounded it since, and only now is a batch of experts known.
        if not (cache and cache.recall([layer for layer, _ in batch])):
            targets = [Target(layer, original.weight(layer), own.hessian, own.factor) for layer, own in batch]
            store(targets, [each.matrix for each in targets], cache)

    def round_rest(cache: RoundedCache | None, divided: bool) -> None:
        name, later = (cache.name, cache.submit) if cache and divided else (None, None)
        done = set(work.weights)
        left = layers, config.damping, any(layer.kind == "experts" for layer in set(layers) - done), done
        for own, _ in calibration.worked_on(name, partial(round_batch, cache), original, *left, later):
            if cache and own[0] not in work.weights:
                cache.recall(own, anywhere=True)

    reach = Reach()
    if not calibration.batches or not config.needs_hessians:
        for layer, target in method.fitted_weights(layers, work.transformed, work.siblings):
            advance(len(work.weights), len(layers))
            weight = original.weight(layer) if work.transforms else target
            work.store(layer, method.quantize(job_of(weight, layer, target)), weight)
    elif config.sequential:
        with phase("calibration"):
            weights = calibration.token_weights(original, layers, method.seed) if config.guided else None
            reach = calibration.in_sequence(original, layers, store_corrected, config.damping, weights)
    else:
        with rounded_cache(method, work) as cache:
            if cache:
                cache.begin()
            if cache and cache.has_room and in_crew():
                round_rest(cache, divided=True)
            round_rest(cache, divided=False)  # after a crew, only what a disk has lost is left
        reach = calibration.reach
    if plain := [layer for layer in layers if layer in reach.unreached]:
        method.notes.append(
            f"Calibration never or hardly reached {named(plain)}, so each is rounded plainly."
        )
    if borrowing := [layer for layer in layers if layer in reach.borrowing]:
        method.notes.append(
            f"Calibration routed too few tokens to {named(borrowing)}, so each borrows from its block's statistics."
        )
    work.unreached = reach.unreached | reach.rare
    work.weights = {layer: work.weights[layer] for layer in layers}
    work.errors = {layer: work.errors[layer] for layer in layers}
