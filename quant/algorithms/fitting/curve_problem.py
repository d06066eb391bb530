"""Measures the error that a choice of each row's four numbers would have once it is stored."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quant.algorithms.fitting.sums import RowSums
from quant.formats.base import Parameters
from quant.formats.curves import Curve
from quant.packing import decode_scale, encode_scale

_OFFSET_LIMIT = 2.0**14  # the limit on c / m, which is stored in float16


@dataclass(frozen=True)
class Fit:
    """A table of levels for each row, in the units of the rows' sums."""

    numbers: Tensor
    """The numbers c, m, lo and hi as [4, rows], rounded as they will be stored."""
    shape: Tensor
    """The value of f⁻¹ at each code, as [rows, levels]. The levels are c + m · shape."""
    mass: Tensor
    pull: Tensor
    error: Tensor

    def where_better(self, other: "Fit") -> "Fit":
        """Keeps the fit with the lower error for each row, so that no step can make a row worse."""
        better = other.error < self.error
        wide = better[:, None].float()  # `lerp` is much quicker than `where`, and exact for 0 and 1
        return Fit(
            torch.where(better, other.numbers, self.numbers),
            self.shape.lerp(other.shape, wide),
            self.mass.lerp(other.mass, wide),
            self.pull.lerp(other.pull, wide),
            torch.minimum(other.error, self.error),
        )


class Problem:
    """The problem of fitting one curve to some rows at one bit width."""

    def __init__(self, sums: RowSums, curve: Curve, bits: int) -> None:
        self.sums, self.curve, self.bits = sums, curve, bits
        self.steps = torch.arange(2**bits, device=sums.unit.device) / (2**bits - 1)
        self.middle = (sums.low + sums.high) / 2
        # A constant row gets a sliver of range, so that its levels still increase.
        self.radius = torch.maximum((sums.high - sums.low) / 2, self.middle.abs() * 2.0**-10)

    def shape(self, lo: Tensor, hi: Tensor) -> Tensor:
        return self.curve.inverse(torch.addcmul(lo[:, None], (hi - lo)[:, None], self.steps))

    def evaluate(self, numbers: Tensor) -> Fit:
        """Rounds the numbers to storable values inside the function's domain, and measures their error."""
        c, m, lo, hi = numbers.nan_to_num(0, 0, 0).clamp(-(2.0**20), 2.0**20)
        top, unit = self.curve.top, self.sums.unit
        lo, hi = (end.clamp(-top, top).half().float() for end in (lo, hi))
        m = decode_scale(encode_scale(torch.maximum(m, c.abs() / _OFFSET_LIMIT) * unit)) / unit
        c = (c / m).nan_to_num_(0).clamp_(-2 * _OFFSET_LIMIT, 2 * _OFFSET_LIMIT).half() * m
        shape = self.shape(lo, hi)
        cells = self.sums.cells(torch.addcmul(c[:, None], m[:, None], shape))
        error = cells.error.masked_fill_(hi <= lo, torch.inf)
        return Fit(torch.stack([c, m, lo, hi]), shape, cells.mass, cells.pull, error)

    def covering(self, reach: Tensor, knee: Tensor | None = None) -> Fit:
        """Returns a fit that spans each row, with the row's farther end at `reach` on the curve.

        The centre c is `knee` if that is given, and otherwise the row's midpoint.
        """
        reach = reach.clamp(self.curve.min_reach, self.curve.max_reach)
        c = self.middle if knee is None else knee
        ends = torch.stack([self.middle - self.radius, self.middle + self.radius]) - c
        far = ends.abs().amax(dim=0)
        whole = torch.arange(-1, 2, 2, device=ends.device)[:, None]
        lo, hi = self.curve.forward(torch.where(far > 0, ends / far, whole) * reach)
        return self.evaluate(torch.stack([c, far / reach, lo, hi]))

    def parameters(self, fit: Fit) -> Parameters:
        """Returns the fit as the parameters of the curved format, with one entry for each row."""
        c, m, lo, hi = fit.numbers
        form = torch.stack([(c / m).nan_to_num(0), lo, hi], dim=-1).half().float()
        return {"scale": decode_scale(encode_scale(m * self.sums.unit)), "form": form}
