"""The stored form of `woq` and `comb`: bit-packed codes and their grid."""

import torch
from torch import Tensor

from quant.config import Kernel
from quant.formats import kernels
from quant.formats.grid import Grid, grouped
from quant.packing import decode_scale, unpack
from quant.stored import StoredWeight, narrowed

_RESTORE_CHUNK = 1 << 22  # weights at a time, which bounds the temporaries


class PackedWeight(StoredWeight):
    """weight[r, j] = (the value of code [r, j] on the grid of row r's group j // group_size) · column_scale[j].

    The levels are worked out on each call: kept, they would cost more than the codes at 8 bits.
    """

    codes: Tensor
    scale: Tensor
    zero: Tensor | None
    form: Tensor | None
    column_scale: Tensor | None

    def __init__(
        self,
        codes: Tensor,
        grid: Grid,
        columns: int,
        group_size: int | None = None,
        column_scale: Tensor | None = None,
        kernel_choice: Kernel = "auto",
    ) -> None:
        """Takes `codes` from `pack`, and `column_scale` [columns] from `encode_scale`."""
        super().__init__(len(codes), columns, grid.bits)
        self.group_size = min(group_size or columns, columns)
        self.function = grid.function
        self.kernel_choice = kernel_choice
        self.register_buffer("codes", codes)
        self.register_buffer("scale", grid.scale)
        self.register_buffer("zero", grid.zero)
        self.register_buffer("form", grid.form)
        self.register_buffer("column_scale", column_scale)

    @property
    def grid(self) -> Grid:
        return Grid(self.bits, self.scale, self.zero, self.function, self.form)

    def restore(self) -> Tensor:
        """The matrix in float32."""
        return self.restore_as(torch.float32)

    def restore_as(self, dtype: torch.dtype) -> Tensor:
        """The matrix in this type, saturating: by the plain path on the CPU, and in one launch on a GPU."""
        return narrowed(self.restore_plain(), dtype) if self.codes.is_cpu else kernels.restore(self, dtype)

    def restore_plain(self) -> Tensor:
        """The plain path, in float32. Every kernel is checked against it."""
        weight = torch.empty(self.rows, self.columns, dtype=torch.float32, device=self.codes.device)
        step = max(1, _RESTORE_CHUNK // self.columns)
        for start in range(0, self.rows, step):
            weight[start : start + step] = self.restore_rows(slice(start, start + step))
        return weight

    def restore_rows(self, index: Tensor | slice) -> Tensor:
        grid = self.grid[index]
        codes = grouped(unpack(self.codes[index], self.bits, self.columns), self.group_size)
        looked_up = self.function is not None and 2**self.bits < self.group_size
        values = grid.levels().gather(-1, codes.long()) if looked_up else grid.values(codes)
        weight = values.flatten(1)[:, : self.columns]
        return weight if self.column_scale is None else weight * decode_scale(self.column_scale)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return kernels.linear(self, x, bias)
