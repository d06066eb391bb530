"""Stand-ins for the kernels that only a GPU has. Each works from the arguments of its launch alone."""

import contextlib
import functools
from types import SimpleNamespace

import pytest
import torch
import triton

from quant.algorithms import gptq
from quant.formats.curved import CurvedFormat
from quant.formats.uniform import UniformFormat
from quant.packing import decode_scale
from quant.stored import narrowed
from tests.pretend_cuda.tensors import leaves, on_gpu


def _matrix(given, bits):
    tensors = {"codes": given.codes.view(torch.uint8), "scale": given.scale}
    if given.parameters is not None:
        tensors["form" if given.FUNCTIONS else "zero"] = given.parameters
    if given.FUNCTIONS:
        function = functools.reduce(lambda inner, outer: f"{outer}({inner})", reversed(given.FUNCTIONS))
        format = CurvedFormat(bits, given.GROUP_SIZE, function=function)
    else:
        format = UniformFormat(bits, given.GROUP_SIZE, has_offset="zero" in tensors)
    matrix = format.matrix(*format.decode(tensors, given.COLUMNS))
    return matrix if given.column_scale is None else matrix * decode_scale(given.column_scale)


def _product(given, matrix):
    given.out.copy_(given.x.float() @ matrix.T + (0 if given.bias is None else given.bias))


def packed_kernel(given):
    matrix = _matrix(given, given.BITS)[given.start : given.stop]
    if given.x is None:
        given.out.copy_(narrowed(matrix, given.out.dtype))
    else:
        _product(given, matrix)


def four_bit_kernel(given):
    _product(given, _matrix(given, 4))


def rounding_kernel(given):
    columns = gptq.Columns(*(getattr(given, name) for name in gptq.Columns._fields))
    gptq._plain_rounder(columns)(given.start, given.targets)


def shuffled_kernel(given):
    rows, columns = given.out.shape
    halves = torch.stack([given.data & 15, given.data >> 4], dim=-1).view(-1, given.places.numel())
    codes = halves[:, given.places.flatten()].view(-1, given.PADDED_COLUMNS)
    numbers = given.numbers.view(torch.bfloat16).float().repeat_interleave(given.GROUP_SIZE, dim=0)
    scale, zero = numbers.permute(2, 1, 0)
    given.out.copy_(((codes.float() - 8) * scale + zero)[:rows, :columns])


STAND_INS = {
    each.__name__: each for each in (packed_kernel, four_bit_kernel, rounding_kernel, shuffled_kernel)
}


def launch(kernel, grid, device, *arguments, **options):
    """A misuse fails the test outright, since the product would answer an exception with the plain path."""
    with torch._C.DisableTorchFunction(), torch.no_grad():
        operands, name = leaves(arguments), kernel.__name__
        if device.type != "cuda" or not all(on_gpu(each) and each.is_contiguous() for each in operands):
            pytest.fail(f"{name} was given a tensor that is in host memory, or is not contiguous")
        if triton.knobs.runtime.interpret:
            kernel[grid](*arguments, **options)
        elif name in STAND_INS:
            STAND_INS[name](SimpleNamespace(**dict(zip(kernel.arg_names, arguments, strict=True))))
        else:
            pytest.fail(f"{name} needs a stand-in in {__name__}")


def _int4_pack(pairs, tiles):
    """It has the shape of CUDA's result, and an order of its own within each 8 rows."""
    bands = pairs.view(len(pairs) // 8, 8, -1).mT.contiguous()
    return bands.view(len(bands), -1).view(torch.int32).view(len(bands), -1, 32, tiles // 2)


def _int4_product(x, packed, group_size, numbers):
    pairs = packed.flatten(1).view(torch.uint8).view(len(packed), -1, 8).mT.flatten(0, 1)
    codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).view(len(pairs), -1, group_size)
    scale, zero = numbers.float().permute(2, 1, 0)[..., None]
    return (x.float() @ ((codes.float() - 8) * scale + zero).flatten(1).to(x.dtype).float().T).to(x.dtype)


@contextlib.contextmanager
def int4_operators():
    """Gives the CPU the two operators behind torchao's 4-bit weights on CUDA."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_convert_weight_to_int4pack", _int4_pack, "CPU")
        library.impl("_weight_int4pack_mm", _int4_product, "CPU")
        yield
