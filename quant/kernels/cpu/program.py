"""The two CPU kernels as LLVM modules: the fused product, and the restoring of rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from quant.kernels.cpu.decoders import BLOCK, Decoder, Format, Place, decode_scales, decoder_class
from quant.kernels.cpu.vector import F32, FLOATS, I16, I32, I64, LANES, Value, Variable, if_given, loop

ENTRY = "run"


class Arguments(NamedTuple):
    """The arguments of a kernel, all 64-bit integers. An address that is 0 stands for None."""

    codes: Value
    scale: Value
    parameters: Value
    """The zero points, or with a function the forms."""
    column_scale: Value
    columns: Value
    group_size: Value
    start: Value
    stop: Value
    """The rows to do."""
    x: Value
    """float32 [tokens, columns]. Restoring has none, and one token."""
    tokens: Value
    bias: Value
    out: Value
    """float32 [tokens, stop], or for restoring [stop − start, padded columns]."""
    scratch: Value
    """float32 [tokens, padded columns]."""
    parallel: Value
    """OpenMP's `GOMP_parallel`, or None to stay on this thread."""
    threads: Value

    @property
    def padded(self) -> Value:
        return (self.columns + (LANES - 1)) // LANES * LANES


def build(format: Format, fused: bool) -> ir.Module:
    """A module whose function `ENTRY` takes `Arguments`."""
    module = ir.Module()
    worker = _worker(module, format, _multiply_row if fused else _restore_row)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * len(Arguments._fields)), ENTRY)
    builder = _builder(entry)
    args = Arguments(*(Value(builder, argument) for argument in entry.args))
    _fill_scratch(args)
    shared = args.start.reserve(I64, len(args) + 1)
    for index, value in enumerate([*args, args.start]):  # the last is the next row that no thread has taken
        (shared + 8 * index).store(value)
    with builder.if_else((args.parallel > 0).raw) as (threaded, alone):
        with threaded:
            signature = ir.FunctionType(ir.VoidType(), [worker.type, I64, I32, I32])
            team = builder.trunc(args.threads.raw, I32)
            builder.call(args.parallel.pointer(signature), [worker, shared.raw, team, I32(0)])
        with alone:
            builder.call(worker, [shared.raw])
    builder.ret_void()
    return module


def _builder(function: ir.Function) -> ir.IRBuilder:
    """Leaves the entry block to the stack's slots."""
    builder = ir.IRBuilder(function.append_basic_block())
    builder.branch(body := function.append_basic_block())
    builder.position_at_end(body)
    return builder


def _fill_scratch(args: Arguments) -> None:
    """x, or else ones, times the column scales, and padded with zeros as the codes are."""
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


def _worker(module: ir.Module, format: Format, do_row: Callable[..., None]) -> ir.Function:
    """What each thread runs. Threads take rows as they come free, so a descheduled one delays little."""
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64]), "worker")
    worker.linkage = "internal"
    worker.attributes.add("noinline")
    builder = _builder(worker)
    shared = Value(builder, worker.args[0])
    args = Arguments(*((shared + 8 * index).load(I64) for index in range(len(Arguments._fields))))
    next_row = (shared + 8 * len(args)).pointer(I64)
    share = ((args.stop - args.start) // (args.threads * 128) + 1) * 16  # whole cache lines of outputs
    with loop(args.start, args.stop, share):  # as often as it could get a share
        first = Value(builder, builder.atomic_rmw("add", next_row, share.raw, "monotonic"))
        with builder.if_then((first + 1 > args.stop).raw):
            builder.ret_void()
        with loop(first, args.stop.minimum(first + share)) as row:
            do_row(format, args, row)
    builder.ret_void()
    return worker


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
