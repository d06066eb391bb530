"""What a method turns a weight matrix into."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn


def narrowed(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast that saturates: the outermost level of a row near float16's largest value lies past it."""
    limit = torch.finfo(dtype).max
    return (matrix.clamp(-limit, limit) if dtype == torch.float16 else matrix).to(dtype)


class StoredWeight(nn.Module, ABC):
    """One matrix [rows, columns] = [outputs, inputs] in the form in which it would be shipped.

    Every tensor that it holds is counted in `bits_per_weight`. Register them as buffers.
    """

    function: str | None = None
    kernel: str = "plain"
    """What ran the latest product, for the `kernel` column."""

    def __init__(self, rows: int, columns: int, bits: int) -> None:
        super().__init__()
        self.rows, self.columns, self.bits = rows, columns, bits

    @abstractmethod
    def restore(self) -> Tensor:
        """The matrix that this stands for, in any floating-point type."""

    def restore_as(self, dtype: torch.dtype) -> Tensor:
        """The matrix in this type, saturating at its largest value."""
        return narrowed(self.restore(), dtype)

    def restore_rows(self, index: Tensor) -> Tensor:
        """Some rows of it."""
        return self.restore()[index]

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """x · Wᵀ + bias, in x's type."""
        return nn.functional.linear(x, self.restore().to(x.dtype), bias)


class DenseWeight(StoredWeight):
    """A matrix as it is, for watching a layer's inputs before it is quantized."""

    matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__(matrix.shape[0], matrix.shape[1], 8 * matrix.element_size())
        self.register_buffer("matrix", matrix)

    def restore(self) -> Tensor:
        return self.matrix
