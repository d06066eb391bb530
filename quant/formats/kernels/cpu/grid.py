"""Finds each group's best scale and nearest grid points, which is the inner loop of the formats with vectors.

With torch's operations, every scale would take the scores of all points through memory twice. Here they stay in
registers.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from quant.formats.kernels.cpu.compiler import compiled, has_avx2
from quant.formats.kernels.cpu.rows import over_rows, team
from quant.formats.kernels.cpu.vector import F32, FLOATS, I64, INTS, LANES, Value, Variable, loop

_BYTES = 4 * LANES


class _Shape(NamedTuple):
    vectors: int
    """In a group."""
    length: int
    variants: int
    runs: int
    """Of `LANES` points, in each variant."""
    tries: int


class _Arguments(NamedTuple):
    pulls: Value
    importance: Value
    """Both are float32 [stop, vectors, length]."""
    scales: Value
    """float32 [stop, tries]."""
    points: Value
    """float32 [variants, runs, length, LANES]."""
    places: Value
    """The results, int64 [stop, vectors], which count within the variant."""
    best: Value
    """int64 [stop], which is the place of the scale times `variants`, plus the variant."""
    start: Value
    stop: Value
    parallel: Value
    threads: Value


def compiled_search(
    values: Tensor, pulls: Tensor, importance: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Matches `quant.formats.vectors.plain_search` on the CPU, but for near ties."""
    variants, count, length = values.shape
    padded = values[:, torch.arange(count + -count % LANES, device="cpu").clamp_(max=count - 1)]
    points = padded.unflatten(1, (-1, LANES)).mT
    shape = _Shape(pulls.shape[-1] // length, length, variants, points.shape[1], scales.shape[-1])
    groups = pulls.shape[:-1]
    inputs = [
        part.float().contiguous()
        for part in (pulls, importance.expand_as(pulls), scales.expand(*groups, -1), points)
    ]
    places = pulls.new_empty(*groups, shape.vectors, dtype=torch.int64)
    best = pulls.new_empty(*groups, 1, dtype=torch.int64)
    addresses = (part.data_ptr() for part in (*inputs, places, best))
    _kernel(shape)(*addresses, 0, best.numel(), *team(pulls.numel() * count))
    return places, best


@functools.cache
def _kernel(shape: _Shape) -> Callable[..., None]:
    return compiled(over_rows(_Arguments, functools.partial(_search_group, shape)), has_avx2())


def _search_group(shape: _Shape, args: _Arguments, group: Value) -> None:
    vectors, length, variants, runs, tries = shape
    scales, span = args.scales + group * (4 * tries), runs * _BYTES
    # Each point's product and norm are kept, for the search under the scale that wins.
    crosses, norms = (group.reserve(F32, variants * vectors * runs * LANES) for _ in range(2))
    least, best = Variable(group.constant(F32, math.inf)), Variable(group.like(0))
    with loop(0, group.like(variants)) as variant:
        totals = [Variable(group.constant(F32, 0.0)) for _ in range(tries)]
        with loop(0, group.like(vectors)) as vector:
            first, kept = (group * vectors + vector) * (4 * length), (variant * vectors + vector) * span
            lowest = [Variable(group.constant(FLOATS, math.inf)) for _ in range(tries)]
            with loop(0, group.like(span), _BYTES) as at:
                cross = norm = group.constant(FLOATS, 0.0)
                for place in range(length):
                    entries = (args.points + (variant * span + at) * length + place * _BYTES).load(FLOATS)
                    cross = entries.fma((args.pulls + first + 4 * place).load(F32).splat(), cross)
                    norm = (entries * entries).fma(
                        (args.importance + first + 4 * place).load(F32).splat(), norm
                    )
                (crosses + kept + at).store(cross)
                (norms + kept + at).store(norm)
                for place, low in enumerate(lowest):
                    low.set(low.get().minimum(norm.fma((scales + 4 * place).load(F32).splat(), cross)))
            for total, low in zip(totals, lowest, strict=True):
                total.set(total.get() + _smallest(low.get()).lane(0))
        for place, total in enumerate(totals):
            error = total.get() * (scales + 4 * place).load(F32)
            best.set((variant + place * variants).where(error < least.get(), best.get()))
            least.set(error.minimum(least.get()))
    (args.best + group * 8).store(best.get())

    place_of_scale = best.get() // variants
    scale, variant = (scales + place_of_scale * 4).load(F32).splat(), best.get() - place_of_scale * variants
    with loop(0, group.like(vectors)) as vector:
        kept = (variant * vectors + vector) * span
        low, found = Variable(group.constant(FLOATS, math.inf)), Variable(group.constant(INTS, 0))
        places = Variable(group.constant(INTS, list(range(LANES))))
        with loop(0, group.like(span), _BYTES) as at:
            score = (norms + kept + at).load(FLOATS).fma(scale, (crosses + kept + at).load(FLOATS))
            found.set(places.get().where(score < low.get(), found.get()))
            low.set(score.minimum(low.get()))
            places.set(places.get() + LANES)
        # Of equal points the first wins, so the padding never does.
        tied = group.constant(INTS, runs * LANES).where(low.get() > _smallest(low.get()), found.get())
        (args.places + (group * vectors + vector) * 8).store(_smallest(tied).lane(0).to(I64))


def _smallest(lanes: Value) -> Value:
    """The least of the lanes, in each of them."""
    for distance in (4, 2, 1):
        lanes = lanes.minimum(lanes.shuffle(lane ^ distance for lane in range(LANES)))
    return lanes
