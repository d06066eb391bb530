"""Products and restoring on CUDA with Triton. No launch waits for the GPU, so CUDA graphs can hold it."""

import math
from typing import TYPE_CHECKING, Any

import torch
import triton
from torch import Tensor

from quant.kernels.gpu import launch
from quant.kernels.gpu.program import packed_kernel
from quant.kernels.operands import operands
from quant.nonlinear.pool import parts

if TYPE_CHECKING:
    from quant.packed import PackedWeight

# Few rows to a block, so that even a layer of 1024 outputs has blocks for every multiprocessor.
_BLOCK_ROWS, _BLOCK_WORDS = 4, 128
_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


def name() -> str:
    return "triton"


def multiply(weight: "PackedWeight", x: Tensor, bias: Tensor | None) -> Tensor:
    """x · Wᵀ + bias, without restoring the matrix."""
    out = x.new_empty((*x.shape[:-1], weight.rows))
    _run(weight, 0, weight.rows, x.contiguous(), bias if bias is None else bias.contiguous(), out)
    return out


def restore(weight: "PackedWeight", start: int, stop: int, dtype: torch.dtype) -> Tensor:
    """Rows start to stop of the matrix."""
    out = weight.codes.new_empty((stop - start, weight.columns), dtype=dtype)
    _run(weight, start, stop, None, None, out)
    return out


def arguments(
    weight: "PackedWeight", start: int, stop: int, x: Tensor | None, bias: Tensor | None, out: Tensor
) -> list[Any]:
    """The kernel's arguments, in order."""
    piece = math.gcd(weight.bits, 8)  # bytes
    return [
        weight.codes.contiguous().view(_UNSIGNED[piece]),
        *operands(weight, out.device, x, bias)[1:],
        *(x, bias, out, start, stop),
        *(weight.columns, weight.group_size, weight.bits, weight.bits // piece),
        weight.function and parts(weight.function),
        torch.finfo(out.dtype).max,
        _BLOCK_ROWS,
        min(_BLOCK_WORDS, triton.next_power_of_2(triton.cdiv(weight.columns, 8))),
    ]


def _run(
    weight: "PackedWeight", start: int, stop: int, x: Tensor | None, bias: Tensor | None, out: Tensor
) -> None:
    grid = (triton.cdiv(stop - start, _BLOCK_ROWS), 1 if x is None else x.numel() // weight.columns)
    launch.launch(packed_kernel, grid, out.device, *arguments(weight, start, stop, x, bias, out))
