"""The same checks run under Triton's interpreter, and on a GPU where there is one."""

import os
import subprocess
import sys

import pytest
import torch

from quant import kernels
from quant.errors import DeviceError
from tests.quant.kernels.weights import FUNCTIONS, LAYOUTS, assert_matches_plain, random_weight

triton = pytest.importorskip("triton")
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
on_each_device = pytest.mark.parametrize(
    "device", ["cpu"] if INTERPRETING else [pytest.param("cuda", marks=pytest.mark.gpu)]
)


def triton_weight(device, *args, **settings):
    weight = random_weight(*args, **settings).to(device)
    weight.kernel_choice = "triton"
    return weight


@pytest.mark.skipif(INTERPRETING, reason="this is that run")
def test_the_checks_pass_under_the_interpreter():
    """Triton chooses between compiling and interpreting when it is imported, hence a new process."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "plain_path"]
    done = subprocess.run(
        command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:]
    assert f"{len(FUNCTIONS) + 16} passed" in done.stdout


@on_each_device
@pytest.mark.parametrize("function", [None, "asinh"])
@pytest.mark.parametrize("bits", range(2, 9))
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
    from triton.backends.compiler import GPUTarget

    from quant.kernels import gpu

    class Driver:
        def get_current_device(self):
            return f"sm_{capability}"

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
    x, out = torch.zeros(1100, dtype=torch.bfloat16), torch.zeros(5, dtype=torch.bfloat16)
    arguments = gpu.arguments(
        random_weight(5, 1100, **settings), 0, 5, *((x, out) if fused else (None, None)), out
    )
    compiled = gpu.packed_kernel.warmup(*arguments, grid=(1,))
    assert compiled.asm["cubin"].startswith(b"\x7fELF")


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
