"""The kernel for every bit width. A tile is [rows, words, 8], and a word's 8 codes always lie in one group."""

import triton
import triton.language as tl

from quant.formats.kernels.gpu.inverses import inverse

_SCALE_BIAS = tl.constexpr(2.0**63)
# Writing a small integer n into the fraction bits of 2²³ gives the float 2²³ + n, which spares a slow conversion.
_MAGIC, _MAGIC_BITS = tl.constexpr(2.0**23), tl.constexpr(0x4B000000)


@triton.jit
def decode_scales(stored: tl.tensor) -> tl.tensor:
    """Decodes stored scales as `quant.packing.decode_scale` does."""
    return ((stored.to(tl.int32) & 0xFFFF) << 14).to(tl.float32, bitcast=True) * _SCALE_BIAS


@triton.jit
def _scales(pointers: tl.tensor) -> tl.tensor:
    return decode_scales(tl.load(pointers))


@triton.jit
def _float16(pointers: tl.tensor) -> tl.tensor:
    return tl.load(pointers).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _codes(codes: tl.tensor, word: tl.tensor, BITS: tl.constexpr, PIECES: tl.constexpr) -> tl.tensor:
    """Loads the codes of words [rows, words]. `codes` points to the widest integers that make up a word."""
    wide: tl.constexpr = tl.uint32 if BITS <= 4 else tl.uint64
    packed = tl.load(codes + word * PIECES).to(wide)
    for piece in tl.static_range(1, PIECES):
        packed |= tl.load(codes + word * PIECES + piece).to(wide) << (piece * 8 * BITS // PIECES)
    shifts = (tl.arange(0, 8) * BITS).to(wide)
    return (packed[:, :, None] >> shifts[None, None, :]).to(tl.int32) & (2**BITS - 1)


@triton.jit
def _values(
    code: tl.tensor,
    scale: tl.tensor,
    parameters: tl.tensor,
    group: tl.tensor,
    BITS: tl.constexpr,
    FUNCTIONS: tl.constexpr,
) -> tl.tensor:
    """Decodes as `Format.values` does. `group` indexes the parameters, and broadcasts against `code`."""
    raised = (code | _MAGIC_BITS).to(tl.float32, bitcast=True)
    if FUNCTIONS is not None:
        form = parameters + group * 3
        lo = _float16(form + 1)
        position = lo + (_float16(form + 2) - lo) * ((raised - _MAGIC) / (2**BITS - 1))
        steps = _float16(form) + inverse(position, FUNCTIONS)
    elif parameters is not None:
        steps = raised - (tl.load(parameters + group).to(tl.float32) + _MAGIC)
    else:
        steps = raised - (2 ** (BITS - 1) + _MAGIC)
    return steps * _scales(scale + group)


@triton.jit(do_not_specialize=["start", "stop"])
def packed_kernel(
    codes: tl.tensor,
    scale: tl.tensor,
    parameters: tl.tensor,
    column_scale: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    COLUMNS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BITS: tl.constexpr,
    PIECES: tl.constexpr,
    FUNCTIONS: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
) -> None:
    """Multiplies a block of rows by one token of x, or, without x, restores them, saturating at ±LIMIT."""
    words: tl.constexpr = (COLUMNS + 7) // 8
    groups: tl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE
    tabulated: tl.constexpr = FUNCTIONS is not None and groups == 1
    token = tl.program_id(1)
    wanted = start + tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    # Past the edges the last row and word are read again, so that no load of a weight needs a mask.
    row = tl.minimum(wanted, stop - 1)[:, None]
    if tabulated:
        # Warp shuffles look the levels up. Triton's compiler fails on a table that is narrower than a warp.
        entry = tl.arange(0, 32 if BITS < 5 else 2**BITS) & (2**BITS - 1)
        levels = _values(entry[None, :], scale, parameters, row, BITS, FUNCTIONS)
    sums = tl.zeros((BLOCK_ROWS, BLOCK_WORDS, 8), tl.float32)

    for first in range(0, words, BLOCK_WORDS):
        word = first + tl.arange(0, BLOCK_WORDS)
        column = (word[:, None] * 8 + tl.arange(0, 8)[None, :])[None, :, :]
        if words % BLOCK_WORDS:
            word = tl.minimum(word, words - 1)
        code = _codes(codes, row * words + word[None, :], BITS, PIECES)
        if tabulated:
            flat = tl.gather(levels, tl.reshape(code, (BLOCK_ROWS, BLOCK_WORDS * 8)), 1)
            weights = tl.reshape(flat, (BLOCK_ROWS, BLOCK_WORDS, 8))
        elif groups == 1:
            weights = _values(code, scale, parameters, row[:, :, None], BITS, FUNCTIONS)
        else:
            group = row * groups + word[None, :] // (GROUP_SIZE // 8)
            weights = _values(code, scale, parameters, group[:, :, None], BITS, FUNCTIONS)

        factor = tl.full(column.shape, 1.0, tl.float32)
        if column_scale is not None:
            factor = _scales(column_scale + tl.minimum(column, COLUMNS - 1))
        if x is not None:
            inputs = tl.load(x + token * COLUMNS + column, mask=column < COLUMNS, other=0.0)
            sums += weights * (inputs.to(tl.float32) * factor)
        else:
            restored = tl.clamp(weights * factor, -LIMIT, LIMIT).to(out.dtype.element_ty)
            inside = (wanted < stop)[:, None, None] & (column < COLUMNS)
            tl.store(out + (wanted - start)[:, None, None] * COLUMNS + column, restored, mask=inside)

    if x is not None:
        total = tl.sum(tl.sum(sums, axis=2), axis=1)
        if bias is not None:
            total += tl.load(bias + wanted, mask=wanted < stop, other=0.0).to(tl.float32)
        tl.store(out + token * stop + wanted, total.to(out.dtype.element_ty), mask=wanted < stop)
