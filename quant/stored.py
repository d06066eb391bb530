"""What a method turns a weight matrix into."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from quant.products import linear

SIMULATED = "simulated"
"""The `kernel` of a weight that another runtime serves. Our time for it says nothing of theirs, and is not taken."""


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

    @property
    def format_name(self) -> str | None:
        """The name of its type, where one method has several."""
        return None

    def __init__(self, rows: int, columns: int, bits: int) -> None:
        super().__init__()
        self.rows, self.columns, self.bits = rows, columns, bits

    @abstractmethod
    def restore(self) -> Tensor:
        """The matrix that this stands for, in any floating-point type."""

    def restore_plain(self) -> Tensor:
        """The same without any compiled kernel."""
        return self.restore()

    def restore_as(self, dtype: torch.dtype) -> Tensor:
        """The matrix in this type, saturating at its largest value."""
        return narrowed(self.restore(), dtype)

    def restore_rows(self, index: Tensor) -> Tensor:
        """Some rows of it."""
        return self.restore()[index]

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """x · Wᵀ + bias, in x's type."""
        return linear(x, self.restore(), bias)


class DenseWeight(StoredWeight):
    """A matrix as it is, in floating point."""

    matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__(matrix.shape[0], matrix.shape[1], 8 * matrix.element_size())
        self.register_buffer("matrix", matrix)

    def restore(self) -> Tensor:
        return self.matrix

    @property
    def format_name(self) -> str:
        return {torch.float16: "F16", torch.bfloat16: "BF16"}.get(self.matrix.dtype, "F32")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows `model.to(device)`, but keeps its type."""
        return super()._apply(lambda part: part.to(fn(part.new_empty(0)).device), recurse)
