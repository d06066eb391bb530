"""The 4-bit product: its values, under Triton's interpreter or on a GPU, and its machine code."""

import pytest
import torch

from quant.packing import encode_scale, pack
from tests.quant.formats.kernels.interpreter import INTERPRETING, on_each_device, passed_under_the_interpreter
from tests.quant.formats.kernels.weights import packed_weight, random_weight

gpu = pytest.importorskip("quant.formats.kernels.gpu")
assembly = pytest.importorskip("quant.formats.kernels.gpu.assembly")

FORMS = {
    "rows": {},
    "groups": {"group_size": 64, "zero": True},
    "curved rows": {"function": "asinh", "column_scale": True},
    "curved groups": {"function": "asinh", "group_size": 64},
}
on_each_form = pytest.mark.parametrize("form", FORMS)


def assert_product(device, weight, x, bias=None):
    """Against float64, allowing for float32's sums and for the rounding of the output."""
    matrix, added = weight.restore_plain().double(), torch.zeros(()) if bias is None else bias.double()
    expected = x.double() @ matrix.T + added
    out = torch.full(expected.shape, torch.nan, dtype=x.dtype, device=device)
    call = gpu.four_bit_call(weight.to(device), x.to(device), bias if bias is None else bias.to(device), out)
    call.run(out.device)
    allowed = 1e-5 * (x.double().abs() @ matrix.abs().T + added.abs())
    assert ((out.cpu() - expected).abs() <= allowed + torch.finfo(x.dtype).eps * expected.abs()).all()


def inputs(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.skipif(INTERPRETING, reason="this is that run")
def test_the_checks_pass_under_the_interpreter():
    assert passed_under_the_interpreter(__file__, "values") == 23


@on_each_device
@pytest.mark.parametrize(
    "rows, columns, tokens, settings",
    [
        (11, 4096, 1, {}),  # blocks of 8 rows that overlap, and no masks
        (1, 1101, 4, {"zero": True, "column_scale": True}),  # an odd width
        (2, 4192, 1, {"group_size": 64, "zero": True}),  # a second turn, and a short last group
        (3, 301, 2, {"group_size": 40}),
        (9, 2064, 1, {"function": "erf(tan)", "column_scale": True}),
        (5, 21, 2, {"function": "cube"}),
        (5, 128, 1, {"function": "asinh", "group_size": 64}),
        (2, 4189, 1, {"function": "log", "group_size": 128, "column_scale": True}),
    ],
)
def test_values_in_every_shape(device, rows, columns, tokens, settings, monkeypatch):
    monkeypatch.setattr(gpu, "_ENOUGH_BLOCKS", 1)  # as many rows to a block as a large layer has
    assert_product(device, random_weight(rows, columns, 4, **settings), inputs(tokens, columns), inputs(rows))


@on_each_device
@on_each_form
@pytest.mark.parametrize(
    "dtype, size, scale",
    [(torch.float16, 6e4, 1e-4), (torch.bfloat16, 1e30, 1e-18), (torch.float32, 1e-9, 1e-15)],
)
def test_values_at_the_extremes(device, form, dtype, size, scale):
    weight = random_weight(1, 128, 4, **FORMS[form])
    weight.scale = encode_scale(torch.full(weight.scale.shape, scale))
    x = inputs(128).clamp(-1, 1) * size
    assert_product(device, weight, x.to(dtype))


@on_each_device
@pytest.mark.parametrize("group_size, zero", [(None, None), (None, 3), (32, 15)])
def test_values_where_a_huge_input_meets_a_weight_of_zero(device, group_size, zero):
    codes, x = torch.arange(64, dtype=torch.uint8)[None] % 16, inputs(64).bfloat16()
    x[codes[0] == (zero or 8)] = 1e9
    scale = torch.full((1, 64 // (group_size or 64)), 0.01)
    zeros = zero and torch.full_like(scale, zero, dtype=torch.uint8)
    assert_product(
        device, packed_weight(pack(codes, 4), 4, 64, encode_scale(scale), group_size, zero=zeros), x
    )


@pytest.mark.skipif(INTERPRETING, reason="the interpreter compiles nothing")
@pytest.mark.parametrize(
    "form, capability, budget",
    [
        pytest.param("rows", 80, 4, marks=pytest.mark.slow),
        ("groups", 90, 4),
        pytest.param("curved rows", 90, 5.5, marks=pytest.mark.slow),
        ("curved groups", 80, 15),
    ],
)
def test_the_machine_code_stays_lean(form, capability, budget, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gpu, "_ENOUGH_BLOCKS", 1)
    x = torch.zeros(14336, dtype=torch.bfloat16)
    call = gpu.four_bit_call(random_weight(8, 14336, 4, **FORMS[form]), x, x[:8], x)
    code = assembly.assemble(call, capability)
    weights = call.step // (32 * call.warps)  # of one thread
    assert 2 < len(code.loop) / weights <= budget
    assert (code.spilled_bytes, code.count("SHFL")) == (0, 0)
    assert code.count("LDS") == (weights if "curved" in form else 0)
    # Codes are read as subnormal numbers, which the interpreter would keep even if the GPU flushed them.
    assert not any(name.startswith(("FFMA", "FMUL")) and "FTZ" in name for name in code.instructions)
