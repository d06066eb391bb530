"""Sorts rows and keeps their prefix sums, so that the error of any table of levels costs O(levels · log width)."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from quant.formats.kernels.cpu.split import compiled_split


class Cells(NamedTuple):
    """The totals for each level of a table, when every weight is rounded to its nearest level."""

    mass: Tensor
    """The number of weights at each level, as [rows, levels]. Each weight counts by its importance."""
    pull: Tensor
    """The sum of (weight − level) over those weights, as [rows, levels]."""
    error: Tensor
    """The squared error of each row, in float64."""


class RowSums:
    """The prefix sums of rows [n, width]. Each row is divided by `unit`, a power of two that brings it within ±1."""

    def __init__(self, rows: Tensor, importance: Tensor | None = None) -> None:
        self.unit = torch.exp2(torch.frexp(rows.abs().amax(dim=1)).exponent.clamp(min=-100).float())
        self.sorted, order = _sort(rows / self.unit[:, None], with_order=importance is not None)
        self.low, self.high = self.sorted[:, 0].clone(), self.sorted[:, -1].clone()
        # This needs float64, since at 8 bits an error is a difference of sums that are 100,000 times as large.
        values = moments = self.sorted.double()
        self._mass = None
        if importance is not None:
            weights = importance.gather(1, order).double()  # type: ignore[arg-type]
            self._mass, moments = _prefix(weights), values * weights
        self._moment = _prefix(moments)
        self._square = torch.einsum("ij,ij->i", moments, values)
        self.mean = self.sorted.mean(dim=1)

    def cells(self, levels: Tensor) -> Cells:
        """Returns the totals for increasing levels [n, count], which are given in the rows' own units."""
        split = compiled_split if levels.is_cpu else plain_split
        mass, moment = split(self.sorted, levels, self._mass, self._moment)
        exact = levels.double()
        pull = torch.addcmul(moment, mass, exact, value=-1)
        error = self._square - torch.linalg.vecdot(exact, moment.add_(pull))
        return Cells(mass.float(), pull.float(), error.nan_to_num_(torch.inf, torch.inf, torch.inf))


def plain_split(
    rows: Tensor, levels: Tensor, masses: Tensor | None, moments: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each level's share of two prefix sums over sorted rows, in float64.

    Without `masses`, every weight counts as 1.
    """
    edges = pad((levels[:, 1:] + levels[:, :-1]).mul_(0.5), (1, 1), value=torch.inf)
    ranks = torch.searchsorted(rows, edges)
    ranks[:, 0] = 0
    return (ranks if masses is None else masses.gather(1, ranks)).diff().double(), moments.gather(
        1, ranks
    ).diff()


def _sort(rows: Tensor, with_order: bool) -> tuple[Tensor, Tensor | None]:
    if rows.device.type != "cpu":
        return rows.sort(dim=1, stable=True)
    # numpy's vectorized sort is many times faster than torch's on the CPU.
    if not with_order:
        return torch.from_numpy(np.sort(rows.numpy(), axis=1)).contiguous(), None
    order = torch.from_numpy(np.argsort(rows.numpy(), axis=1))
    return rows.gather(1, order), order


def _prefix(values: Tensor) -> Tensor:
    sums = values.new_empty(len(values), values.shape[1] + 1)
    sums[:, 0] = 0
    torch.cumsum(values, dim=1, out=sums[:, 1:])
    return sums


def batch_rows(width: int, device: torch.device) -> int:
    """Returns how many rows to fit at once. No setting affects it, so a fit is the same alone or with others."""
    return max(1, (1 << (21 if device.type == "cpu" else 25)) // max(width, 512))


def summed_batches(groups: Tensor, importance: Tensor | None) -> Iterator[RowSums]:
    """Yields the sums of [rows, groups, size], one batch at a time. `importance` is [rows or 1, groups, size]."""
    rows, weights = groups.flatten(0, 1), None if importance is None else importance.flatten(0, 1)
    step = batch_rows(rows.shape[1], rows.device)
    for start in range(0, len(rows), step):
        batch = rows[start : start + step]
        places = torch.arange(start, start + len(batch), device=rows.device)
        yield RowSums(batch, None if weights is None else weights[places % len(weights)])
