"""Running sums over the inputs of one layer."""

import torch
from torch import Tensor

from quant.algorithms.calibration.held_out import Sketch
from quant.algorithms.calibration.reach import tokens_needed
from quant.algorithms.calibration.stream import Batches
from quant.models.head import multiplies_into_float32
from quant.models.layers import Layer
from quant.products import add_product

_BAND = 512  # of a symmetric sum, bands of so many rows are computed from the diagonal on


class Moment:
    """The running mean of a·bᵀ over tokens."""

    def __init__(self, layer: Layer, device: torch.device, rows: int | None = None) -> None:
        """b is as wide as the layer's input, and so is a unless it has so many `rows`."""
        self.layer, self.count = layer, 0
        self.total = torch.zeros(rows or layer.columns, layer.columns, device=device)

    def add(self, a: Tensor, b: Tensor) -> None:
        a, b = a.flatten(0, -2), b.flatten(0, -2)
        if a.dtype == b.dtype and multiplies_into_float32(a):
            self.total += torch.mm(a.T, b, out_dtype=torch.float32)
        else:
            self.total.addmm_(a.T.float(), b.float())
        self.count += len(a)

    def mean(self) -> Tensor:
        return self.total.div_(max(1, self.count))


class Inputs(Moment):
    """A layer's Hessian, and beside it the inputs that are held out of it."""

    def __init__(self, layer: Layer, device: torch.device) -> None:
        super().__init__(layer, device)
        self.sketch, self._banded = Sketch(layer.columns, device), device.type == "cpu"
        self.seen: list[Tensor | int] = [0, 0]
        """The tokens that are fitted and held out. Some models give an expert zeros for those routed elsewhere."""

    def see(self, x: Tensor, held_out: bool) -> None:
        whole, x = x, x.flatten(0, -2)
        self.seen[held_out] += x.any(dim=1).sum() if self.layer.kind == "experts" else len(x)
        if held_out:
            self.sketch.add(whole)
        elif self._banded:
            x = x.float()
            for start in range(0, x.shape[1], _BAND):
                add_product(
                    self.total[start : start + _BAND, start:], x[:, start : start + _BAND].T, x[:, start:]
                )
            self.count += len(x)
        else:
            self.add(x, x)

    def summed(self) -> Tensor:
        """The sum of x·xᵀ over the fitted tokens."""
        return mirrored(self.total) if self._banded else self.total

    def found(self, batches: Batches) -> tuple[Tensor | None, Tensor | None]:
        if not self.seen[0] >= tokens_needed(self.layer, batches):
            return None, None
        return self.summed().div_(max(1, self.count)), self.sketch.rows() if self.seen[1] else None


def mirrored(matrix: Tensor) -> Tensor:
    """Fills the lower triangle from the upper, in place and in tiles that the processor's cache holds."""
    if not matrix.is_cpu:
        return matrix.triu_().add_(matrix.triu(1).T)
    for start in range(0, len(matrix), _BAND):
        rows = slice(start, start + _BAND)
        corner = matrix[rows, rows]
        corner.copy_(corner.triu() + corner.triu(1).T)
        for other in range(start + _BAND, len(matrix), _BAND):
            matrix[other : other + _BAND, rows] = matrix[rows, other : other + _BAND].T
    return matrix
