"""Rounds a block of columns by GPTQ in one launch. Rows are independent, so each program takes a few of one matrix."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from quant.formats.kernels.gpu import Call

_BLOCK_ROWS = 32


@triton.jit(do_not_specialize=["start", "count"])
def rounding_kernel(
    targets: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    errors: tl.tensor,
    codes: tl.tensor,
    carry: tl.tensor,
    groups: tl.tensor,
    codebook: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    column_scale: tl.tensor,
    columns: tl.tensor,
    rows: tl.tensor,
    group_count: tl.tensor,
    CODES: tl.constexpr,
    SEARCH_STEPS: tl.constexpr,
    OWN_CODEBOOKS: tl.constexpr,
    OWN_COLUMN_SCALES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """The operands from `weight` to `column_scale` are the fields of `quant.algorithms.gptq.Columns`."""
    # Past the edge, the last row is rounded again, to the same result.
    row = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), rows - 1)
    slot, expert = tl.arange(0, BLOCK_COLUMNS).to(tl.int64), tl.program_id(1).to(tl.int64)
    targets += expert * count * rows
    waiting = tl.load(targets + slot[:, None] * rows + row[None, :], mask=(slot < count)[:, None], other=0.0)
    first = expert * columns + start  # of all the experts' columns, one after the other
    for step in range(count):
        column = first + step
        cell, group = column * rows + row, (expert * group_count + tl.load(groups + column)) * rows + row
        factor = tl.full((BLOCK_ROWS,), 1.0, tl.float32)
        if column_scale is not None:
            factor *= tl.load(column_scale + (cell if OWN_COLUMN_SCALES else column))
        multiplier, shift = tl.load(scale + group), tl.load(offset + group)
        target = tl.div_rn(tl.sum(tl.where((slot == step)[:, None], waiting, 0.0), axis=0), factor)
        place = tl.div_rn(target - shift, tl.where(multiplier == 0, 1.0, multiplier))

        # The code is the number of midpoints below `place`, which is found one bit at a time.
        entries = codebook + group * (CODES if OWN_CODEBOOKS else 0)
        code = tl.zeros((BLOCK_ROWS,), tl.int32)
        for bit in tl.static_range(SEARCH_STEPS - 1, -1, -1):
            tried = tl.minimum(code + (1 << bit), CODES - 1)
            midpoint = 0.5 * (tl.load(entries + tried - 1) + tl.load(entries + tried))
            code = tl.where(place > midpoint, tried, code)

        error = tl.load(weight + cell) - (multiplier * tl.load(entries + code) + shift) * factor
        tl.store(errors + cell, error)
        tl.store(codes + cell, code.to(tl.uint8))
        later = (slot > step) & (slot < count)
        shares = tl.load(carry + (first + slot) * columns + start + step, mask=later, other=0.0)
        waiting += shares[:, None] * error[None, :]


def rounding_call(columns: Any, start: int, targets: Tensor) -> Call:
    """Rounds the columns from `start` on, whose `targets` already hold the errors of all earlier blocks."""
    codes, (count, rows) = columns.codebook.shape[-1], targets.shape[-2:]
    arguments = [
        *(targets.contiguous(), start, count, *columns, *columns.weight.shape[-2:], columns.scale.shape[-2]),
        *(codes, (codes - 1).bit_length(), columns.codebook.ndim > 1),
        columns.column_scale is not None and columns.column_scale.shape[-1] > 1,
        *(triton.next_power_of_2(count), _BLOCK_ROWS),
    ]
    grid = triton.cdiv(rows, _BLOCK_ROWS), targets.shape[:-2].numel()
    return Call(rounding_kernel, grid, arguments, 1, _BLOCK_ROWS)


def round_block(columns: Any, start: int, targets: Tensor) -> None:
    rounding_call(columns, start, targets).run(targets.device)
