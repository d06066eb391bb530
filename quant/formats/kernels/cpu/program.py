"""Builds a packed weight's two kernels as LLVM modules: the fused product, and one that restores rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from quant.formats.kernels.cpu.decoders import BLOCK, Decoder, Format, Place, decode_scales, decoder_class
from quant.formats.kernels.cpu.rows import over_rows
from quant.formats.kernels.cpu.vector import F32, FLOATS, I16, LANES, Value, Variable, if_given, loop


class Arguments(NamedTuple):
    """The arguments of a kernel, all 64-bit integers. An address that is 0 stands for None."""

    codes: Value
    scale: Value
    parameters: Value
    """The zero points, or the forms if the format is curved."""
    column_scale: Value
    columns: Value
    group_size: Value
    start: Value
    stop: Value
    """The range of rows to process."""
    x: Value
    """The inputs, float32 [tokens, columns]. When restoring, it is 0 and `tokens` is 1."""
    tokens: Value
    bias: Value
    out: Value
    """The result, float32 [tokens, stop]. When restoring, it is [stop − start, padded columns]."""
    scratch: Value
    """float32 [tokens, padded columns]."""
    parallel: Value
    threads: Value

    @property
    def padded(self) -> Value:
        return (self.columns + (LANES - 1)) // LANES * LANES


def build(format: Format, fused: bool) -> ir.Module:
    """Builds a kernel that takes `Arguments`."""
    return over_rows(Arguments, partial(_multiply_row if fused else _restore_row, format), _fill_scratch)


def _fill_scratch(args: Arguments) -> None:
    """Fills the scratch with x (or ones, without x) times the column scales, padded with zeros as the codes are."""
    with loop(0, args.tokens) as token:
        target = args.scratch + token * args.padded * 4
        (target + (args.padded - LANES) * 4).store(token.constant(FLOATS, 0.0))
        with loop(0, args.columns) as column:
            value = Variable(token.constant(F32, 1.0))
            with if_given(args.x):
                value.set((args.x + (token * args.columns + column) * 4).load(F32))
            with if_given(args.column_scale):
                value.set(value.get() * decode_scales((args.column_scale + column * 2).load(I16)))
            (target + column * 4).store(value.get())


class _Group(NamedTuple):
    decoder: Decoder
    codes: Value
    """The address of its row's codes."""
    start: Value
    stop: Value

    def visit(self, use: Callable[[int, Value, Value], None]) -> None:
        """Calls `use(part of a block, byte offset of the columns as floats, weights)` over the group."""
        blocks_end = self.start + (self.stop - self.start) // BLOCK * BLOCK
        address = Variable(self.codes + self.start // LANES * self.decoder.bits)
        with loop(self.start * 4, blocks_end * 4, BLOCK * 4) as offset:
            for part, weights in enumerate(self.decoder.block(address.get())):
                use(part, offset + part * LANES * 4, weights)
            address.set(address.get() + BLOCK // LANES * self.decoder.bits)
        with loop(blocks_end * 4, self.stop * 4, LANES * 4) as offset:
            use(0, offset, self.decoder.eight(address.get()))
            address.set(address.get() + self.decoder.bits)


@contextmanager
def _each_group(format: Format, args: Arguments, row: Value) -> Iterator[_Group]:
    groups = (args.columns + args.group_size - 1) // args.group_size
    codes = args.codes + row * (args.padded // LANES * format.bits)
    with loop(0, groups) as group:
        place = Place(args.scale, args.parameters, row * groups + group, args.stop * groups - 1)
        decoder = decoder_class(format)(format, place)
        start = group * args.group_size
        yield _Group(decoder, codes, start, args.columns.minimum(start + args.group_size))


def _multiply_row(format: Format, args: Arguments, row: Value) -> None:
    with loop(0, args.tokens) as token:
        x = args.scratch + token * args.padded * 4
        sums = [Variable(row.constant(FLOATS, 0.0)) for _ in range(BLOCK // LANES)]

        def add(part: int, offset: Value, weights: Value) -> None:
            sums[part].set(weights.fma((x + offset).load(FLOATS), sums[part].get()))

        with _each_group(format, args, row) as group:
            group.visit(add)
        total = (sums[0].get() + sums[1].get()) + (sums[2].get() + sums[3].get())
        for half in (4, 2, 1):
            total = total.shuffle(range(half)) + total.shuffle(range(half, 2 * half))
        result = Variable(total.lane(0))
        with if_given(args.bias):
            result.set(result.get() + (args.bias + row * 4).load(F32))
        (args.out + (token * args.stop + row) * 4).store(result.get())


def _restore_row(format: Format, args: Arguments, row: Value) -> None:
    out = args.out + (row - args.start) * args.padded * 4
    with _each_group(format, args, row) as group:
        group.visit(lambda _, at, weights: (out + at).store(weights * (args.scratch + at).load(FLOATS)))
