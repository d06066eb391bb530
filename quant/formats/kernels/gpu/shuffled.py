"""Restores 4-bit codes that lie in another library's order, which is given as a table."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quant.formats.kernels.gpu import Call

_BLOCK_COLUMNS = 1024


@triton.jit(do_not_specialize=["padded_rows"])
def shuffled_kernel(
    data: tl.tensor,
    places: tl.tensor,
    numbers: tl.tensor,
    out: tl.tensor,
    padded_rows: tl.tensor,
    COLUMNS: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr,
    BAND_ROWS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Writes (code − 8) · scale + zero for a stretch of one row."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    inside = column < COLUMNS
    place = tl.load(places + row % BAND_ROWS * PADDED_COLUMNS + column, mask=inside, other=0)
    band = data + row // BAND_ROWS * (BAND_ROWS * PADDED_COLUMNS // 2)
    code = (tl.load(band + (place >> 1)).to(tl.int32) >> (place & 1) * 4) & 15
    # A pair holds two bfloat16 numbers, each of which is the upper half of its float32.
    pair = tl.load(numbers + column // GROUP_SIZE * padded_rows + row, mask=inside, other=0)
    scale, zero = (pair << 16).to(tl.float32, bitcast=True), (pair >> 16 << 16).to(tl.float32, bitcast=True)
    weight = (code - 8).to(tl.float32) * scale + zero
    tl.store(out + row * COLUMNS + column, weight.to(out.dtype.element_ty), mask=inside)


def shuffled_call(data: Tensor, places: Tensor, numbers: Tensor, group_size: int, out: Tensor) -> Call:
    """Returns the launch that fills `out` [rows, columns] from contiguous tensors, which may be padded both ways.

    `data` holds whole bands of rows, one after the other. `places` [rows of a band, columns] says which half
    of which byte of a band holds each code. `numbers` [groups, rows, 2] holds the scales and zeros in bfloat16.
    """
    (rows, columns), (band_rows, padded_columns) = out.shape, places.shape
    arguments = [
        *(data.view(torch.uint8), places, numbers.view(torch.int32), out, numbers.shape[1]),
        *(columns, padded_columns, band_rows, group_size, _BLOCK_COLUMNS),
    ]
    return Call(shuffled_kernel, (rows, triton.cdiv(columns, _BLOCK_COLUMNS)), arguments, 4, _BLOCK_COLUMNS)
