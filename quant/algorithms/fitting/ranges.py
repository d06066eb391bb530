"""Narrows each group's range to the one with the least weighted error. The weights are sorted only once."""

import torch
from torch import Tensor

from quant.algorithms.fitting.sums import summed_batches
from quant.formats.base import Format, Parameters

_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5, 0.4, 0.3)


def narrowed_range(format: Format, groups: Tensor, importance: Tensor) -> Parameters:
    """Fits a format whose levels ascend. If it has an offset, the two ends are narrowed one after the other."""
    ranges = []
    for sums in summed_batches(groups, importance):
        full = torch.stack([sums.low, sums.high]) * sums.unit
        best, least = full, torch.full_like(sums.unit, torch.inf, dtype=torch.float64)
        for ends in (slice(0, 1), slice(1, 2)) if format.has_offset else (slice(0, 2),):
            for shrink in _SHRINKS:
                tried = best.clone()
                tried[ends] = full[ends] * shrink
                codebook, scale, offset = format.levels(format.covering(tried[0], tried[1]))
                table = torch.addcmul(offset[:, None], scale[:, None], codebook)
                error = sums.cells(table / sums.unit[:, None]).error
                best, least = torch.where(error < least, tried, best), torch.minimum(error, least)
        ranges.append(best)
    low, high = torch.cat(ranges, dim=1).view(2, *groups.shape[:2])
    return format.covering(low, high)
