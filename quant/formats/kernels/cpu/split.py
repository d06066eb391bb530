"""Finds where a table's levels fall in sorted rows, which is the inner loop of every fit.

`torch.searchsorted` does one search after another and mispredicts half its branches. Here the searches of
a row advance together, without a branch, so their loads overlap.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from quant.formats.kernels.cpu.compiler import compiled, has_avx2
from quant.formats.kernels.cpu.rows import over_rows, team
from quant.formats.kernels.cpu.vector import F32, F64, I32, I64, Value, Variable, if_given, loop, vector

_TOGETHER = 16
_PREFETCHED = 1024  # the most weights to prefetch, since searches touch little of a much wider row
_SEARCH_COST = 64  # one search costs as much as this many weights of a product


class _Arguments(NamedTuple):
    rows: Value
    """float32 [stop, width]."""
    width: Value
    halvings: Value
    """How often the width is halved, rounding up, until it is 1."""
    levels: Value
    """float32 [stop, size]."""
    size: Value
    masses: Value
    moments: Value
    """float64 [stop, width + 1]. `masses` may be 0."""
    mass: Value
    moment: Value
    """The results, float64 [stop, size]."""
    start: Value
    stop: Value
    parallel: Value
    threads: Value


def compiled_split(
    rows: Tensor, levels: Tensor, masses: Tensor | None, moments: Tensor
) -> tuple[Tensor, Tensor]:
    """Matches `quant.algorithms.fitting.sums.plain_split` bit for bit, for finite float32 rows on the CPU."""
    (height, width), count, levels = rows.shape, levels.shape[1], levels.contiguous()
    for tensor, dtype, columns in (
        (rows, torch.float32, width),
        (levels, torch.float32, count),
        (moments if masses is None else masses, torch.float64, width + 1),
        (moments, torch.float64, width + 1),
    ):
        if (tensor.dtype, tensor.shape, tensor.is_contiguous()) != (dtype, (height, columns), True):
            raise ValueError(
                f"expected contiguous {dtype} {height, columns}, not {tensor.dtype} {tensor.shape}"
            )
    mass, moment = moments.new_empty(2, height, count)
    _kernel()(
        rows.data_ptr(),
        width,
        (width - 1).bit_length(),
        levels.data_ptr(),
        count,
        0 if masses is None else masses.data_ptr(),
        moments.data_ptr(),
        mass.data_ptr(),
        moment.data_ptr(),
        0,
        height,
        *team(levels.numel() * _SEARCH_COST),
    )
    return mass, moment


@functools.cache
def _kernel() -> Callable[..., None]:
    return compiled(over_rows(_Arguments, _split_row), has_avx2())


def _split_row(args: _Arguments, row: Value) -> None:
    last = args.size - 1
    mass, moment = args.mass + row * args.size * 8, args.moment + row * args.size * 8

    def levels(first: Value) -> Value:
        places = [last.minimum(first + lane) for lane in range(_TOGETHER)]
        return vector([(args.levels + (row * args.size + place) * 4).load(F32) for place in places])

    # A search would wait for memory at every step, so the next row is fetched meanwhile.
    with loop(0, args.width.minimum(_PREFETCHED) * 4, 64) as at:
        (args.rows + (row + 1) * args.width * 4 + at).prefetch()
    # The ranks are kept in `mass` for now, so that the sums can be read in a later loop that does no search.
    with loop(0, last, _TOGETHER) as first:
        ranks = _ranks(args, args.rows + row * args.width * 4, (levels(first + 1) + levels(first)) * 0.5)
        for lane in range(_TOGETHER):
            (mass + last.minimum(first + lane) * 8).store(ranks.lane(lane).to(I64))
    (mass + last * 8).store(args.width)

    sums = row * (args.width + 1) * 8
    mass_below, moment_below = (Variable(row.constant(F64, 0.0)) for _ in range(2))
    with loop(0, args.size * 8, 8) as at:
        rank = (mass + at).load(I64)
        weight = Variable(rank.to(F64))
        with if_given(args.masses):
            weight.set((args.masses + sums + rank * 8).load(F64))
        for out, total, below in (
            (mass, weight.get(), mass_below),
            (moment, (args.moments + sums + rank * 8).load(F64), moment_below),
        ):
            (out + at).store(total - below.get())
            below.set(total)


def _ranks(args: _Arguments, row: Value, edges: Value) -> Value:
    """Counts the row's weights that are below each edge. All of them count as below NaN, as in torch."""

    def below(places: Value) -> Value:
        weights = vector([(row + places.lane(lane).to(I64) * 4).load(F32) for lane in range(_TOGETHER)])
        return row.new(row.builder.fcmp_unordered("<", weights.raw, edges.raw))

    zeros = row.constant(ir.VectorType(I32, _TOGETHER), 0)
    base, size = Variable(zeros), Variable(row.new(row.builder.trunc(args.width.raw, I32)).splat(_TOGETHER))
    with loop(0, args.halvings):
        half = size.get() >> 1
        size.set(size.get() - half)
        base.set((base.get() + half).where(below(base.get() + half), base.get()))
    return base.get() + below(base.get()).to(I32)
