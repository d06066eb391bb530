"""`comb`: non-linear quantization, after Venâncio and Lopes, "PTNQ: Post-Training Non-Linear Quantization"."""

import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from quant.algorithms.fitting.curve import fit
from quant.algorithms.fitting.curve_problem import Problem
from quant.algorithms.fitting.sums import batch_rows, summed_batches
from quant.config.functions import AUTO, POOL
from quant.config.recipe import parse_recipe
from quant.formats.base import Format, Parameters
from quant.formats.curved import CurvedFormat
from quant.formats.curves import curve
from quant.formats.levels import grouped
from quant.methods.codebook import CodebookMethod, clipped
from quant.methods.contract import Job
from quant.models.layers import Layer

_AUTO_FIRST = "asinh"  # column scales are chosen under it


class Comb(CodebookMethod):
    """Levels that are evenly spaced in f(weight), with four numbers fitted to each row or group."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fitted: dict[str, Parameters] = {}
        """The parameters that `fitted_weights` has made already, by layer."""

    def fitted_weights(
        self, layers: Sequence[Layer], weight_of: Callable[[Layer], Tensor], siblings: Sequence[Any] = ()
    ) -> Iterator[tuple[Layer, Tensor]]:
        """The siblings are fitted on the same sorted rows, and keep only their parameters, in host memory."""
        if self.fitted:
            yield from super().fitted_weights(layers, weight_of)
            return
        methods = [self, *siblings]
        wanted = [(method, method.config.function, method.config.bits) for method in methods]
        for bundle in _bundles(layers, self.group_size, self.device):
            start = time.perf_counter()
            weights = [weight_of(layer) for layer in bundle]
            rows = torch.cat([clipped(weight, self.config.clip) for weight in weights])
            fits = _fit(grouped(rows, self.group_size), None, bundle[0].name, wanted)
            for method, parameters in zip(methods, fits, strict=True):
                kept = {name: part if method is self else part.cpu() for name, part in parameters.items()}
                ends = pairwise([0, *accumulate(layer.rows for layer in bundle)])
                for layer, (first, last) in zip(bundle, ends, strict=True):
                    method.fitted[layer.name] = {name: part[first:last] for name, part in kept.items()}
            share = (time.perf_counter() - start) / len(methods)
            for other in siblings:
                other.shared_seconds += share
            del rows
            yield from zip(bundle, weights, strict=True)

    def formats(self, layer: Layer, bits: int) -> Sequence[Format]:
        every = sorted((function.name for function in POOL), key=lambda name: name != _AUTO_FIRST)
        functions = every if self.config.function == AUTO else [str(self.config.function)]
        return [CurvedFormat(bits, self.group_size, function=function) for function in functions]

    def stacks(self, layer: Layer) -> bool:
        return True

    def fit(
        self, job: Job, groups: Tensor, importance: Tensor | None, formats: Sequence[Any]
    ) -> list[Parameters]:
        if fitted := self.fitted.pop(job.layer.name, None):
            return [{name: part.to(groups.device) for name, part in fitted.items()}]
        return _fit(groups, importance, job.layer.name, [(self, each.function, job.bits) for each in formats])


def _fit(
    groups: Tensor,
    importance: Tensor | None,
    name: str,
    wanted: Sequence[tuple[Comb, str | None, int | None]],
) -> list[Parameters]:
    """Several functions, widths and recipes on the same sorted rows. None of them affects another."""
    generators = [
        torch.Generator().manual_seed(zlib.crc32(f"{method.seed} {name}".encode())) for method, _, _ in wanted
    ]
    parts: list[list[Parameters]] = [[] for _ in wanted]
    for sums in summed_batches(groups, importance):
        for (method, function, bits), generator, found in zip(wanted, generators, parts, strict=True):
            assert function and bits and method.config.params
            problem = Problem(sums, curve(function), bits)
            found.append(problem.parameters(fit(problem, parse_recipe(method.config.params), generator)))
    return [
        {key: torch.cat([batch[key] for batch in found]).unflatten(0, groups.shape[:2]) for key in found[0]}
        for found in parts
    ]


def _bundles(layers: Sequence[Layer], group_size: int | None, device: torch.device) -> Iterator[list[Layer]]:
    """Small layers of one width, stacked up to a batch: one at a time, they would be mostly overhead."""
    waiting: dict[int, list[Layer]] = defaultdict(list)
    for layer in layers:
        size = min(group_size or layer.columns, layer.columns)
        room = batch_rows(size, device) * size // layer.columns
        bundle = waiting[layer.columns]
        if bundle and sum(other.rows for other in bundle) + layer.rows > room:
            yield waiting.pop(layer.columns)
        waiting[layer.columns].append(layer)
    yield from waiting.values()
