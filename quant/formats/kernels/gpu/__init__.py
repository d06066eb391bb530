"""Multiplies by packed weights and restores them with Triton. No launch waits, so a CUDA graph can hold any of them."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from quant.config.functions import parts
from quant.formats.kernels.gpu import launch
from quant.formats.kernels.gpu.four_bit import four_bit_kernel
from quant.formats.kernels.gpu.program import packed_kernel
from quant.formats.kernels.operands import Packed, operands

# A block has few rows, so that even a layer of 1024 outputs has blocks for every multiprocessor.
_BLOCK_ROWS, _BLOCK_WORDS = 4, 128
_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}
_WARP = 32
_ENOUGH_BLOCKS = 512  # about four for each multiprocessor of an A100 or H100


class Call(NamedTuple):
    """One kernel launch. Its shape depends only on the layer's, so the same input always gives the same bits."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: list[Any]
    warps: int
    step: int
    """How many weights a block handles in one turn of its innermost loop."""

    def run(self, device: torch.device) -> None:
        launch.launch(self.kernel, self.grid, device, *self.arguments, num_warps=self.warps)


def name() -> str:
    return "triton"


def multiply(weight: Packed, x: Tensor, bias: Tensor | None) -> Tensor:
    """Returns x · Wᵀ + bias without restoring the matrix."""
    out = x.new_empty((*x.shape[:-1], weight.rows))
    tensors = x.contiguous(), bias if bias is None else bias.contiguous(), out
    call = four_bit_call(weight, *tensors) or general_call(weight, 0, weight.rows, *tensors)
    call.run(out.device)
    return out


def restore(weight: Packed, start: int, stop: int, dtype: torch.dtype) -> Tensor:
    """Restores the matrix's rows from `start` up to `stop`."""
    out = weight.codes.new_empty((stop - start, weight.columns), dtype=dtype)
    general_call(weight, start, stop, None, None, out).run(out.device)
    return out


def general_call(
    weight: Packed, start: int, stop: int, x: Tensor | None, bias: Tensor | None, out: Tensor
) -> Call:
    """Returns the launch that multiplies at any bit width. Without x, the launch restores the rows instead."""
    piece = math.gcd(weight.bits, 8)  # bytes
    words = min(_BLOCK_WORDS, triton.next_power_of_2(triton.cdiv(weight.columns, 8)))
    arguments = [
        *_tensors(weight, piece, x, bias, out),
        *(start, stop, weight.columns, weight.group_size, weight.bits, weight.bits // piece),
        weight.function and parts(weight.function),
        *(torch.finfo(out.dtype).max, _BLOCK_ROWS, words),
    ]
    grid = (triton.cdiv(stop - start, _BLOCK_ROWS), 1 if x is None else x.numel() // weight.columns)
    return Call(packed_kernel, grid, arguments, 4, _BLOCK_ROWS * words * 8)


def four_bit_call(weight: Packed, x: Tensor, bias: Tensor | None, out: Tensor) -> Call | None:
    """Returns the launch of the 4-bit product, or None where the general kernel serves better."""
    if weight.bits != 4:
        return None
    words, grouped = triton.cdiv(weight.columns, 8), weight.group_size < weight.columns
    tables_in_loop = grouped and weight.function is not None
    # A longer run shares a group's parameters among more weights, but scatters a warp's loads of x.
    longest = 8 if tables_in_loop else 4 if weight.function is None else 2
    run = math.gcd(longest, words, weight.group_size // 8 if grouped else 0)
    if tables_in_loop and 8 * run <= 16:  # there would be as many levels to work out as weights
        return None
    # There are at least two warps, since with only one, Triton would take up to 16 shuffles to look up a level.
    warps = 4 if words // run > 2 * _WARP else 2
    rows = min(4 if tables_in_loop else 8, 2 * warps, 1 << weight.rows.bit_length() - 1)
    while rows > 2 and weight.rows < rows * _ENOUGH_BLOCKS:
        rows //= 2
    arguments = [
        *_tensors(weight, 4, x, bias, out),
        *(weight.rows, weight.columns, weight.group_size, weight.function and parts(weight.function)),
        *(rows, run, warps * _WARP),
    ]
    grid = (triton.cdiv(weight.rows, rows), x.numel() // weight.columns)
    return Call(
        four_bit_kernel, grid, arguments, warps, (1 if tables_in_loop else rows) * run * 8 * warps * _WARP
    )


def _tensors(
    weight: Packed, piece: int, x: Tensor | None, bias: Tensor | None, out: Tensor
) -> list[Tensor | None]:
    """Returns the first arguments of both kernels, with the codes as unsigned integers of `piece` bytes."""
    codes, *parameters = operands(weight, out.device, x, bias)
    assert codes is not None
    return [codes.view(_UNSIGNED[piece]), *parameters, x, bias, out]
