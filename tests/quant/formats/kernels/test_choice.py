"""Which path runs off the CPU, and what it costs. Meta tensors stand in for a GPU's."""

import sys
from unittest import mock

import pytest
import torch

from quant.errors import DeviceError
from quant.formats import kernels
from tests.quant.formats.kernels.counting import device_work
from tests.quant.formats.kernels.weights import random_weight

triton = pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def forget_obstacles():
    kernels.triton_obstacle.cache_clear()
    yield
    kernels.triton_obstacle.cache_clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_restoring_is_one_allocation_and_one_launch(dtype):
    weight = random_weight(24, 128, 4, "asinh", 64, column_scale=True).to("meta")
    x = torch.empty(100, 128, dtype=dtype, device="meta")
    with device_work() as work:
        assert weight.restore_as(dtype).dtype == dtype
        assert weight.restore().dtype == torch.float32
        weight(x)
    assert work == ["new_empty", "packed_kernel"] * 3 + ["mm"]
    assert weight.kernel == "triton-restore"


@pytest.mark.parametrize(
    "bits, settings, kernel",
    [
        (4, {"group_size": 64, "zero": True}, "four_bit_kernel"),
        (4, {"function": "asinh", "group_size": 32}, "four_bit_kernel"),
        (4, {"function": "asinh", "group_size": 16}, "packed_kernel"),
        (3, {}, "packed_kernel"),
    ],
)
def test_decoding_is_one_allocation_and_one_launch(bits, settings, kernel):
    weight, x = random_weight(24, 128, bits, **settings).to("meta"), torch.empty(4, 128, device="meta")
    with device_work() as work:
        weight(x)
    assert (work, weight.kernel) == (["new_empty", kernel], "triton")


def test_without_triton_auto_is_plain_and_triton_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    weight, x = random_weight(4, 8, 4).to("meta"), torch.empty(8, device="meta")
    assert (weight(x).shape, weight.kernel, weight.restore().shape) == ((4,), "plain", (4, 8))
    weight.kernel_choice = "triton"
    with pytest.raises(DeviceError, match="needs Triton"):
        weight(x)


@pytest.mark.parametrize(
    "capability, failure, message",
    [((7, 5), None, "this GPU has 7.5"), ((9, 0), RuntimeError("no cc"), "C compiler.*no cc")],
)
def test_a_gpu_that_triton_cannot_use(monkeypatch, capability, failure, message):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(
        triton.runtime.driver, "_active", mock.Mock(**{"get_current_target.side_effect": failure})
    )
    weight, where = random_weight(4, 8, 4), (torch.device("cuda", 0), torch.float16)
    assert kernels._backend(weight, *where) is None
    weight.kernel_choice = "triton"
    with pytest.raises(DeviceError, match=message):
        kernels._backend(weight, *where)
