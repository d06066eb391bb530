"""Random packed weights, made without any fitting, and the comparison of a kernel with the plain path."""

import pytest
import torch

from quant.config.functions import POOL
from quant.formats import kernels
from quant.formats.curved import CurvedFormat
from quant.formats.curves import curve
from quant.formats.packed import PackedWeight
from quant.formats.uniform import UniformFormat
from quant.packing import encode_scale, pack

FUNCTIONS = [*(function.name for function in POOL), "log(sin)", "tanh(sqrt(asinh))"]
# The quick tests of each function cover 4 bits.
WIDTHS = [3, 8, *(pytest.param(bits, marks=pytest.mark.slow) for bits in (2, 4, 5, 6, 7))]
LAYOUTS = [
    {"rows": 1, "columns": 1},
    {"rows": 17, "columns": 64},
    {"rows": 5, "columns": 1101, "column_scale": True},
    {"rows": 7, "columns": 301, "group_size": 40, "zero": True, "column_scale": True},
    {"rows": 3, "columns": 1100, "group_size": 512, "zero": True},
]


def packed_weight(codes, bits, columns, scale, group_size=None, function=None, **more):
    if function is None:
        format = UniformFormat(bits, group_size, has_offset=more.get("zero") is not None)
    else:
        format = CurvedFormat(bits, group_size, function=function)
    return PackedWeight(format, columns, {"codes": codes, "scale": scale, **more})


def random_weight(
    rows, columns, bits, function=None, group_size=None, zero=False, column_scale=False, seed=0
):
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape):
        return torch.rand(shape, generator=generator)

    def codes(*shape):
        return torch.randint(2**bits, shape, dtype=torch.uint8, generator=generator)

    groups = -(-columns // (group_size or columns))
    scale = encode_scale(0.01 + 0.02 * uniform(rows, groups))
    if function is None:
        more = {"zero": codes(rows, groups) if zero else None}
    else:
        shape = curve(function)
        # From the smallest reach to the largest, and to the very end of the curve in the first row.
        reach = shape.min_reach * (shape.max_reach / shape.min_reach) ** uniform(rows, groups, 2)
        ends = shape.forward(reach).clamp(max=shape.top)
        ends[0] = shape.top
        offset = 0.2 * (uniform(rows, groups) - 0.5) * reach[..., 0]
        form = torch.stack([offset, -ends[..., 0], ends[..., 1]], dim=-1).half().view(torch.int16)
        more = {"form": form}
    scales = encode_scale(0.5 + uniform(columns)) if column_scale else None
    return packed_weight(
        pack(codes(rows, columns), bits),
        bits,
        columns,
        scale,
        group_size,
        function,
        column_scale=scales,
        **more,
    )


def assert_matches_plain(weight, kernel, dtype=torch.float32):
    """Restoring, the fused product and the product of a long input, against float64 on the CPU."""
    device = weight.codes.device
    plain = weight.restore_plain().cpu().double()
    error = (kernels.restore(weight).cpu() - plain).abs()
    assert (error <= 2e-5 * plain.abs().amax(1, keepdim=True)).all(), error.max()
    generator = torch.Generator().manual_seed(0)
    bias = torch.randn(weight.rows, generator=generator).to(dtype)
    for shape, ran, added in [
        ((), kernel, None),
        ((3, 1), kernel, bias),
        ((2, 5), f"{kernel}-restore", bias),
    ]:
        x = torch.randn(*shape, 2 * weight.columns, generator=generator).to(device, dtype)[..., ::2]
        out = weight(x, added if added is None else added.to(device))
        assert (weight.kernel, out.dtype, out.shape) == (ran, dtype, (*shape, weight.rows))
        x, added = x.cpu().double(), torch.zeros(()) if added is None else added.double()
        allowed = max(2e-5, 2 * torch.finfo(dtype).eps) * (x.abs() @ plain.abs().T + added.abs())
        assert ((out.cpu() - (x @ plain.T + added)).abs() <= allowed).all()
