"""Builds the outer loop of every CPU kernel, which shares rows out among torch's own threads."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir

from quant.formats.kernels.cpu.vector import I32, I64, Value, loop

ENTRY = "run"
_THREADED_WORK = 1 << 16  # with fewer weights, waking the other threads costs more than they save


def _find_openmp() -> int:
    """Returns the address of `GOMP_parallel` in the OpenMP library that torch uses, or 0 if it has none.

    A second pool of threads would compete for the cores with torch's, which spin between operations.
    """
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


OPENMP = _find_openmp()


def team(work: int) -> tuple[int, int]:
    """Returns a kernel's `parallel` and `threads`, for as much work as a product with `work` weights."""
    # A kernel uses all the threads or just one, since OpenMP ends those that a smaller team leaves idle.
    threads = torch.get_num_threads() if OPENMP and work >= _THREADED_WORK else 1
    return OPENMP if threads > 1 else 0, threads


def over_rows(
    arguments: Any, do_row: Callable[[Any, Value], None], prepare: Callable[[Any], None] | None = None
) -> ir.Module:
    """Builds a module whose function `ENTRY` calls `prepare` once, and then `do_row` for each row.

    `arguments` is a named tuple of the function's arguments, all 64-bit integers. Among them are the rows,
    `start` and `stop`, and `parallel` and `threads` from `team`.
    """
    module = ir.Module()
    worker = _worker(module, arguments, do_row)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * len(arguments._fields)), ENTRY)
    builder = _builder(entry)
    args = arguments(*(Value(builder, argument) for argument in entry.args))
    if prepare:
        prepare(args)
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
    """Returns a builder that starts after the entry block, which is kept for stack allocations."""
    builder = ir.IRBuilder(function.append_basic_block())
    builder.branch(body := function.append_basic_block())
    builder.position_at_end(body)
    return builder


def _worker(module: ir.Module, arguments: Any, do_row: Callable[[Any, Value], None]) -> ir.Function:
    """Builds each thread's function. Threads take rows as they come free, so a descheduled one delays little."""
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64]), "worker")
    worker.linkage = "internal"
    worker.attributes.add("noinline")
    builder = _builder(worker)
    shared = Value(builder, worker.args[0])
    args = arguments(*((shared + 8 * index).load(I64) for index in range(len(arguments._fields))))
    next_row = (shared + 8 * len(args)).pointer(I64)
    share = ((args.stop - args.start) // (args.threads * 128) + 1) * 16  # whole cache lines of outputs
    with loop(args.start, args.stop, share):  # enough turns for one thread to take every share
        first = Value(builder, builder.atomic_rmw("add", next_row, share.raw, "monotonic"))
        with builder.if_then((first + 1 > args.stop).raw):
            builder.ret_void()
        with loop(first, args.stop.minimum(first + share)) as row:
            do_row(args, row)
    builder.ret_void()
    return worker
