"""The Triton kernels for every width, and for torchao's 4-bit weights."""

import pytest
import torch

from quant.errors import DeviceError
from quant.formats import kernels
from quant.packing import pack
from tests.quant.formats.kernels.interpreter import INTERPRETING, on_each_device, passed_under_the_interpreter
from tests.quant.formats.kernels.weights import (
    FUNCTIONS,
    LAYOUTS,
    WIDTHS,
    assert_matches_plain,
    random_weight,
)

triton = pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """These tests must see the kernels' own values, and not the plain path that would take a wrong one's place."""
    monkeypatch.setattr(kernels.trust, "fault", lambda *_: None)


def triton_weight(device, *args, **settings):
    weight = random_weight(*args, **settings).to(device)
    weight.kernel_choice = "triton"
    return weight


@pytest.mark.skipif(INTERPRETING, reason="this is that run")
@pytest.mark.parametrize(
    ("marks", "checks"), [("not slow", len(FUNCTIONS) + 7), pytest.param("slow", 10, marks=pytest.mark.slow)]
)
def test_the_checks_pass_under_the_interpreter(marks, checks):
    assert passed_under_the_interpreter(__file__, "plain_path", marks) == checks


@on_each_device
@pytest.mark.parametrize("function", [None, "asinh"])
@pytest.mark.parametrize("bits", WIDTHS)
def test_every_width_and_layout_matches_the_plain_path(device, bits, function):
    for layout in LAYOUTS:
        assert_matches_plain(triton_weight(device, bits=bits, function=function, **layout), "triton")


@on_each_device
@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_function_matches_the_plain_path(device, function):
    assert_matches_plain(triton_weight(device, 4, 72, 4, function), "triton")
    assert_matches_plain(triton_weight(device, 4, 256, 8, function, group_size=16), "triton")


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_inputs_match_the_plain_path(device, dtype):
    assert_matches_plain(triton_weight(device, 9, 72, 4, "asinh"), "triton", dtype=dtype)


@pytest.mark.skipif(INTERPRETING, reason="the interpreter compiles nothing")
@pytest.mark.parametrize(
    "capability, fused, settings",
    [
        (80, True, {"bits": 4}),
        (90, True, {"bits": 4, "function": "asinh", "column_scale": True}),
        (80, True, {"bits": 3, "group_size": 64, "zero": True}),
        (90, True, {"bits": 6, "function": "erf(tan)", "group_size": 128}),
        (90, False, {"bits": 8, "function": "cube"}),
    ],
)
def test_it_compiles_for_a100_and_h100(capability, fused, settings, monkeypatch, tmp_path):
    """The interpreter accepts code that the compiler does not. Compiling needs no GPU."""
    from quant.formats.kernels.gpu import assembly, general_call

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x, out = torch.zeros(1100, dtype=torch.bfloat16), torch.zeros(5, dtype=torch.bfloat16)
    call = general_call(random_weight(5, 1100, **settings), 0, 5, *((x, out) if fused else (None, None)), out)
    assert any(name.startswith("STG") for name in assembly.assemble(call, capability).instructions)


@on_each_device
def test_torchaos_int4_matches_the_plain_path(device):
    from quant.formats.kernels.gpu.shuffled import shuffled_call
    from quant.formats.torchao import Int4Weight, _int4_places

    torch.manual_seed(0)
    codes, numbers = torch.randint(16, (114, 1088), dtype=torch.uint8), torch.randn(17, 114, 2).bfloat16()
    parts = {"codes": pack(codes, 4).to(device), "scale_and_zero": numbers.to(device)}
    stored = Int4Weight.from_portable(114, 1088, 4, 64, **parts)
    places = _int4_places(64, 64 * len(stored.scale_and_zero), stored.qdata.device)
    out = torch.empty(114, 1088, device=device)
    shuffled_call(stored.qdata, places, stored.scale_and_zero, 64, out).run(out.device)
    scale, zero = numbers.float().repeat_interleave(64, dim=0).permute(2, 1, 0)
    assert torch.equal(out.cpu(), (codes.float() - 8) * scale + zero)


@pytest.mark.skipif(INTERPRETING, reason="the interpreter compiles nothing")
@pytest.mark.parametrize("capability", [80, 90])
def test_restoring_torchaos_int4_compiles(capability, monkeypatch, tmp_path):
    from quant.formats.kernels.gpu.assembly import assemble
    from quant.formats.kernels.gpu.shuffled import shuffled_call

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    places, numbers = torch.empty(16, 1024, dtype=torch.int32), torch.empty(16, 16, 2, dtype=torch.bfloat16)
    call = shuffled_call(places, places, numbers, 64, numbers.new_empty(16, 576))
    assert assemble(call, capability).count("STG.E.128") == 1


@pytest.mark.skipif(INTERPRETING, reason="the interpreter runs on the CPU")
def test_on_the_cpu_it_is_refused_rather_than_replaced():
    with pytest.raises(DeviceError, match="runs on CUDA"):
        triton_weight("cpu", 4, 8, 4)(torch.zeros(8))


@pytest.mark.gpu
def test_it_is_the_default():
    weight = random_weight(4, 8, 4).cuda()
    weight(torch.zeros(8, device="cuda"))
    assert weight.kernel == "triton"


@pytest.mark.gpu
def test_a_cuda_graph_replays_it_on_new_inputs():
    weight, x = triton_weight("cuda", 64, 128, 4, "asinh"), torch.zeros(128, device="cuda")
    weight(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = weight(x)
    x.fill_(1)
    graph.replay()
    torch.testing.assert_close(out, kernels.restore(weight).sum(1), rtol=1e-4, atol=1e-4)
