"""Multiplies by 4-bit codes, one token at a time, as in decoding.

A thread takes a run of RUN words, of 8 codes each, from each of BLOCK_ROWS rows. A run lies in one group, so
its parameters are loaded and applied once, and its inputs are converted once for all the rows. Every value is
a vector with one element for each thread, or a tuple of those, which leaves Triton no layout to convert.
"""

import triton
import triton.language as tl

from quant.formats.kernels.gpu.inverses import inverse
from quant.formats.kernels.gpu.program import decode_scales
from quant.formats.kernels.gpu.tuples import rotate, stack, unstack

# The bits of an integer n < 2²⁴ are the float32 n · 2⁻¹⁴⁹. That spares a conversion, which runs at an eighth
# of a multiply-add's rate. The largest power of 2 raises it to n · 2⁻²², and the scale makes up the rest.
_RAISE, _REST = tl.constexpr(2.0**127), tl.constexpr(2.0**22)


@triton.jit
def _loads_started(rows: tl.tensor) -> tl.tensor:
    """Returns true, but the compiler cannot know that. A branch on it starts all earlier loads before later work.

    Otherwise the assembler saves registers by moving each load down to its first use, and a thread waits for
    memory once for each load instead of once for them all.
    """
    tl.debug_barrier()
    return rows > 0


@triton.jit
def _inputs(
    x: tl.tensor,
    column_scale: tl.tensor,
    run: tl.tensor,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    """Loads each run's 8 · RUN inputs in float32, times their column scales. Those past the last column are 0."""
    inputs: tl.tuple = ()
    for word in tl.static_range(RUN):
        column = (run[:, None] * RUN + word) * 8 + tl.arange(0, 8)[None, :]
        tile = _within(x, column, COLUMNS, RAGGED).to(tl.float32)
        if column_scale is not None:
            tile *= decode_scales(_within(column_scale, column, COLUMNS, RAGGED))
        inputs += unstack(tile)
    return inputs


@triton.jit
def _within(vector: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr, RAGGED: tl.constexpr) -> tl.tensor:
    return tl.load(vector + column, mask=column < COLUMNS, other=0) if RAGGED else tl.load(vector + column)


@triton.jit
def _words(row: tl.tensor, run: tl.tensor, RUN: tl.constexpr) -> tl.tuple:
    """Loads the words of each run, up to 128 bits at a time."""
    width: tl.constexpr = min(RUN, 4)
    words: tl.tuple = ()
    for first in tl.static_range(0, RUN, width):
        words += unstack(tl.load(row + first + run[:, None] * RUN + tl.arange(0, width)[None, :]))
    return words


@triton.jit
def _uniform_sum(words: tl.tuple, inputs: tl.tuple, zero: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Returns total + Σ (code − zero) · input · 2⁻²².

    The multiply-add that raises a code also subtracts the zero point, exactly. Subtracting zero · Σ input
    afterwards would lose the other terms whenever a huge input meets a weight of 0.
    """
    lowered = zero.to(tl.int32).to(tl.float32, bitcast=True) * -_RAISE
    for index in tl.static_range(len(inputs)):
        total = tl.fma(_steps(words[index // 8], index % 8, lowered), inputs[index], total)
    return total


@triton.jit
def _steps(word: tl.tensor, PLACE: tl.constexpr, lowered: tl.tensor) -> tl.tensor:
    """Returns (code − zero) · 2⁻²² for one code of a word. The six codes in its low 24 bits need no shift."""
    kept: tl.constexpr = PLACE if PLACE < 6 else 5 if PLACE == 6 else 0
    masked = (word >> 4 * (PLACE - kept)) & (15 << 4 * kept)
    return tl.fma(masked.to(tl.float32, bitcast=True), _RAISE / 16**kept, lowered)


@triton.jit
def _places(words: tl.tuple, first: tl.tensor, STRIDE: tl.constexpr) -> tl.tuple:
    """Returns first + code · STRIDE for each code. The two terms must have no bit in common."""
    places: tl.tuple = ()
    for index in tl.static_range(8 * len(words)):
        places += ((((words[index // 8] >> index % 8 * 4) & 15).to(tl.int32) * STRIDE) | first,)
    return places


@triton.jit
def _looked_up(table: tl.tensor, places: tl.tuple) -> tl.tuple:
    """Looks the places up in a flat table. Triton reads it from shared memory, which costs two barriers a call."""
    tile = stack(places)
    return unstack(tl.reshape(tl.gather(table, tl.ravel(tile), 0), tile.shape))


@triton.jit
def _curve_sum(levels: tl.tuple, FIRST: tl.constexpr, inputs: tl.tuple, total: tl.tensor) -> tl.tensor:
    """Returns total + Σ level · input, for the levels from FIRST on."""
    for index in tl.static_range(len(inputs)):
        total = tl.fma(levels[FIRST + index], inputs[index], total)
    return total


@triton.jit
def _form(pointers: tl.tensor) -> tl.tuple:
    """Loads the offset, lo and hi of a curved format's `form`."""
    numbers: tl.tuple = ()
    for index in tl.static_range(3):
        numbers += (tl.load(pointers + index).to(tl.float16, bitcast=True).to(tl.float32),)
    return numbers


@triton.jit
def _row_levels(
    forms: tl.tensor, BLOCK_ROWS: tl.constexpr, THREADS: tl.constexpr, FUNCTIONS: tl.constexpr
) -> tl.tensor:
    """Returns the unscaled levels as a flattened table [row, code]. Each thread works out one level."""
    tl.static_assert(16 * BLOCK_ROWS <= THREADS)
    entry = tl.arange(0, THREADS)
    offset, lo, hi = _form(forms + entry // 16 % BLOCK_ROWS * 3)
    return offset + inverse(lo + (hi - lo) * ((entry % 16).to(tl.float32) / 15), FUNCTIONS)


@triton.jit
def _group_levels(form: tl.tuple, FUNCTIONS: tl.constexpr) -> tl.tensor:
    """Returns the unscaled levels as a flattened [code, thread], so a thread's lie in one bank of shared memory."""
    offset, lo, hi = form
    positions: tl.tuple = ()
    for code in tl.static_range(16):
        positions += (lo + (hi - lo) * (code / 15),)
    return tl.ravel(tl.trans(offset[:, None] + inverse(stack(positions), FUNCTIONS)))


@triton.jit(do_not_specialize=["rows"])
def four_bit_kernel(
    codes: tl.tensor,
    scale: tl.tensor,
    parameters: tl.tensor,
    column_scale: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    FUNCTIONS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    RUN: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Multiplies BLOCK_ROWS ≤ rows rows by one token. RUN divides the words of a row and of a group."""
    words: tl.constexpr = (COLUMNS + 7) // 8
    groups: tl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE
    ragged: tl.constexpr = COLUMNS % (8 * RUN * THREADS) != 0
    rest: tl.constexpr = _REST if FUNCTIONS is None else 1.0
    token, thread = tl.program_id(1), tl.arange(0, THREADS)
    # The last block overlaps the one before it, so that no load of a weight needs a mask.
    wanted = tl.program_id(0) * BLOCK_ROWS
    top = tl.minimum(wanted, rows - BLOCK_ROWS).to(tl.int64)
    codes += top * words
    scale += top * groups
    if parameters is not None:
        parameters += top * groups * (1 if FUNCTIONS is None else 3)
    if FUNCTIONS is not None and groups == 1:
        table = _row_levels(parameters, BLOCK_ROWS, THREADS, FUNCTIONS)
    # The scales and the bias are loaded first, so that the end of the block does not wait for them.
    block = tl.arange(0, BLOCK_ROWS)
    factor = decode_scales(tl.load(scale + block)) * rest if groups == 1 else 1.0
    added = 0.0 if bias is None else tl.load(bias + top + block).to(tl.float32)
    nothing = tl.zeros((THREADS,), tl.float32)
    sums: tl.tuple = (nothing,) * BLOCK_ROWS

    # Each row's sum is taken from the front of `sums` and put back at the end.
    for first in range(0, words // RUN, THREADS):
        run = first + thread
        if ragged:
            run = tl.minimum(run, words // RUN - 1)
        group = 0 if groups == 1 else run // (GROUP_SIZE // 8 // RUN)
        inputs = _inputs(x + token * COLUMNS, column_scale, first + thread, COLUMNS, RUN, ragged)
        if FUNCTIONS is None:
            loaded: tl.tuple = ()
            for row in tl.static_range(BLOCK_ROWS):
                group_of_row = row * groups + group
                zero = tl.full((), 8, tl.uint8) if parameters is None else tl.load(parameters + group_of_row)
                stored = 0 if groups == 1 else tl.load(scale + group_of_row)
                loaded += ((_words(codes + row * words, run, RUN), zero, stored),)
            if _loads_started(rows):
                for row in tl.static_range(BLOCK_ROWS):
                    packed, zero, stored = loaded[row]
                    part = _uniform_sum(packed, inputs, zero, sums[0] if groups == 1 else nothing)
                    if groups > 1:
                        part = tl.fma(part, decode_scales(stored) * rest, sums[0])
                    sums = rotate(sums, part)
        elif groups == 1:
            places: tl.tuple = ()
            for row in tl.static_range(BLOCK_ROWS):
                places += _places(_words(codes + row * words, run, RUN), 16 * row, 1)
            levels = _looked_up(table, places)
            for row in tl.static_range(BLOCK_ROWS):
                sums = rotate(sums, _curve_sum(levels, row * 8 * RUN, inputs, sums[0]))
        else:
            for row in range(BLOCK_ROWS):  # too long to unroll
                packed = _words(codes + row * words, run, RUN)
                stored = tl.load(scale + row * groups + group)
                form = _form(parameters + (row * groups + group) * 3)
                if _loads_started(rows):
                    table = _group_levels(form, FUNCTIONS)
                    part = _curve_sum(_looked_up(table, _places(packed, thread, THREADS)), 0, inputs, nothing)
                    sums = rotate(sums, tl.fma(part, decode_scales(stored), sums[0]))

    total = tl.sum(stack(sums), axis=0) * factor + added
    tl.store(out + token * rows + top + block, total.to(out.dtype.element_ty), mask=top + block >= wanted)
