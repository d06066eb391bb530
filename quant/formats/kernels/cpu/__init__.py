"""Multiplies by packed weights and restores them on the CPU, with compiled float32 kernels on torch's threads."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from quant.formats.kernels.cpu.compiler import compiled, has_avx2
from quant.formats.kernels.cpu.decoders import Format
from quant.formats.kernels.cpu.program import build
from quant.formats.kernels.cpu.rows import team
from quant.formats.kernels.operands import Packed, operands
from quant.stored import narrowed


@functools.cache
def _kernel(format: Format, fused: bool) -> Callable[..., None]:
    return compiled(build(format, fused), format.avx2)


def name() -> str:
    return "avx2" if has_avx2() else "portable"


def multiply(weight: Packed, x: Tensor, bias: Tensor | None) -> Tensor:
    """Returns x · Wᵀ + bias without restoring the matrix."""
    wide = x.float().contiguous()
    out = wide.new_empty((*x.shape[:-1], weight.rows))
    _run(weight, 0, weight.rows, wide, bias if bias is None else bias.float().contiguous(), out)
    return out if x.dtype is torch.float32 else out.to(x.dtype)


def restore(weight: Packed, start: int, stop: int, dtype: torch.dtype) -> Tensor:
    """Restores the matrix's rows from `start` up to `stop`."""
    out = torch.empty(stop - start, weight.columns + -weight.columns % 8, dtype=torch.float32, device="cpu")
    _run(weight, start, stop, None, None, out)
    return narrowed(out[:, : weight.columns], dtype)


def _run(weight: Packed, start: int, stop: int, x: Tensor | None, bias: Tensor | None, out: Tensor) -> None:
    columns = weight.columns
    tensors = operands(weight, out.device, x, bias)
    tokens = 1 if x is None else x.numel() // columns
    scratch = out.new_empty(tokens * (columns + 7))
    tabulated = weight.function is not None and 2 * 2**weight.bits <= weight.group_size
    _kernel(Format(weight.bits, weight.function, tabulated, has_avx2()), x is not None)(
        *[0 if tensor is None else tensor.data_ptr() for tensor in tensors],
        columns,
        weight.group_size,
        start,
        stop,
        0 if x is None else x.data_ptr(),
        tokens,
        0 if bias is None else bias.data_ptr(),
        out.data_ptr(),
        scratch.data_ptr(),
        *team((stop - start) * columns),
    )
