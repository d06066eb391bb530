"""Evenly spaced levels."""

import torch
from torch import Tensor

from quant.algorithms.fitting.sums import summed_batches
from quant.formats.grid import Grid
from quant.packing import decode_scale, encode_scale

_SHRINKS = (0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5, 0.4, 0.3)


def covering(low: Tensor, high: Tensor, bits: int, symmetric: bool) -> Grid:
    """The grid that spans each range. An asymmetric one is widened to hold 0, on an integer zero point."""
    top = 2**bits - 1
    if symmetric:
        return Grid(bits, encode_scale(torch.maximum(-low, high) / (top / 2)))
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = encode_scale((high - low) / top)
    zero = (-low / decode_scale(scale)).nan_to_num(0).round().clamp(0, top)
    return Grid(bits, scale, zero.to(torch.uint8))


def round_symmetric(groups: Tensor, bits: int) -> Tensor:
    """Codes on the covering symmetric grid. The order of operations is fixed: the largest weight is a tie."""
    largest = groups.abs().amax(dim=-1, keepdim=True)
    half = 2 ** (bits - 1)
    codes = (groups / largest.masked_fill_(largest == 0, 1)).mul_(half - 0.5).round_()
    return codes.clamp_(-half, half - 1).add_(half).to(torch.uint8)


def fitted(groups: Tensor, importance: Tensor, bits: int, symmetric: bool) -> Grid:
    """The covering grid, narrowed at each end for as long as that lowers the weighted error."""
    ranges = []
    for sums in summed_batches(groups, importance):
        full = torch.stack([sums.low, sums.high]) * sums.unit
        best, least = full, torch.full_like(sums.unit, torch.inf, dtype=torch.float64)
        for ends in (slice(0, 2),) if symmetric else (slice(0, 1), slice(1, 2)):
            for shrink in (1.0, *_SHRINKS):
                tried = best.clone()
                tried[ends] = full[ends] * shrink
                levels = covering(tried[0], tried[1], bits, symmetric).levels()
                error = sums.cells(levels / sums.unit[:, None]).error
                best, least = torch.where(error < least, tried, best), torch.minimum(error, least)
        ranges.append(best)
    low, high = torch.cat(ranges, dim=1).view(2, *groups.shape[:2])
    return covering(low, high, bits, symmetric)
