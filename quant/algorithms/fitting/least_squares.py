"""Fits any format by weighted least squares: it rounds to several ranges, and solves each for a scale and offset."""

import functools
from collections.abc import Callable, Iterator
from itertools import pairwise, repeat

import torch
from torch import Tensor
from torch.linalg import vecdot

from quant.algorithms.fitting.grid import fit_grid
from quant.formats.base import Format, Parameters, looked_up
from quant.formats.vectors import VectorFormat

_REACHES = (0.82, 0.88, 0.94, 1.0, 1.06)  # the shares of a group's range that the levels are tried over
_CELLS = 2048  # the size of the table that rounds weights to an uneven codebook during a fit


def least_squares(format: Format, groups: Tensor, importance: Tensor) -> Parameters:
    """Fits [rows, groups, size] for the least squared error, weighted by `importance` [rows or 1, groups, size]."""
    if isinstance(format, VectorFormat):
        return fit_grid(format, groups, importance)
    step = max(1, (1 << (18 if groups.is_cpu else 26)) // groups[0].numel())
    weights = importance.split(step) if len(importance) > 1 else repeat(importance)
    scales, offsets = zip(*map(functools.partial(_fit, format), groups.split(step), weights), strict=True)
    return format.parameters(torch.cat(scales), torch.cat(offsets))


def _fit(format: Format, groups: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    rounded = _rounding(format, groups.device)
    mass, total = importance.sum(dim=-1), vecdot(groups, importance)
    best = None
    for start, shift in _starts(format, groups.amin(dim=-1), groups.amax(dim=-1)):
        inverse = torch.where(start == 0, 0.0, 1 / start)[..., None]
        entries = rounded(
            (groups - shift[..., None]).mul_(inverse) if format.has_offset else groups * inverse
        )
        weighted = entries * importance
        square, cross, entry_sum = vecdot(weighted, entries), vecdot(weighted, groups), weighted.sum(dim=-1)
        if format.has_offset:
            spread = mass * square - entry_sum.square()
            scale = torch.where(
                spread > 1e-4 * mass * square, (mass * cross - entry_sum * total) / spread, start
            )
            shift = format.constrained(scale, (total - scale * entry_sum) / mass)[1]
        scale, offset = format.constrained(
            torch.where(square > 0, (cross - shift * entry_sum) / square, start), shift
        )
        # This is the weighted squared error minus that of storing zeros, which is the same for every try.
        error = scale * (scale * square - 2 * cross) + offset * (
            offset * mass + 2 * (scale * entry_sum - total)
        )
        tried = torch.stack([error, scale, offset])
        best = tried if best is None else torch.where(error < best[0], tried, best)
    assert best is not None
    return best[1], best[2]


def _starts(format: Format, low: Tensor, high: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the scales and offsets to try. Each end of an asymmetric codebook is tried on the largest weight."""
    least, most = min(format.codebook()), max(format.codebook())
    largest, none = torch.where(high >= -low, high, low), torch.zeros_like(low)
    low = format.constrained(high - low, low)[1] if format.has_offset else low
    # Finer levels gain less from giving up the ends of the range.
    for reach in (1 + (reach - 1) * min(2.0, 16 / 2**format.bits) for reach in _REACHES):
        if format.has_offset:
            scale = (high - low) * (reach / (most - least))
            for centre in (0.25, 0.75):
                yield format.constrained(scale, low + (high - low) * ((1 - reach) * centre) - scale * least)
        elif -least == most:
            yield format.constrained(largest.abs() * (reach / most), none)
        else:
            for end in filter(None, (least, most)):
                yield format.constrained(largest * (reach / end), none)


@functools.cache
def _rounding(format: Format, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Returns a function that rounds numbers to the codebook's nearest entries, in place if it can."""
    entries = sorted(set(format.codebook()))
    least, most = entries[0], entries[-1]
    if least == int(least) and all(b - a == 1 for a, b in pairwise(entries)):
        return lambda place: place.round_().clamp_(least, most)
    ascending = torch.tensor(entries, dtype=torch.float32, device="cpu")
    centres = least + (torch.arange(_CELLS, device="cpu") + 0.5) * ((most - least) / _CELLS)
    table = ascending[torch.bucketize(centres, (ascending[1:] + ascending[:-1]) / 2)].to(device)
    return lambda place: looked_up(
        table, place.sub_(least).mul_(_CELLS / (most - least)).clamp_(0, _CELLS - 1)
    )
