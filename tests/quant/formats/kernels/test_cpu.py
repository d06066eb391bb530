import math
import os
import subprocess
import sys

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quant.errors import InputError
from quant.formats import kernels
from quant.formats.kernels import cpu
from quant.formats.kernels.cpu import compiler, rows
from quant.models.memory import held_bytes
from quant.packing import encode_scale, pack
from tests.quant.formats.kernels.weights import (
    FUNCTIONS,
    LAYOUTS,
    WIDTHS,
    assert_matches_plain,
    packed_weight,
    random_weight,
)


@pytest.fixture(params=["avx2", "portable"])
def path(request, monkeypatch):
    if request.param == "avx2" and not compiler.has_avx2():
        pytest.skip("this processor has no AVX2")
    monkeypatch.setattr(cpu, "has_avx2", lambda: request.param == "avx2")
    return request.param


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("function", [None, "asinh"])
@pytest.mark.parametrize("bits", WIDTHS)
def test_every_width_and_layout_matches_the_plain_path(path, bits, function):
    for layout in LAYOUTS:
        assert_matches_plain(random_weight(bits=bits, function=function, **layout), path)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_function_matches_the_plain_path(function):
    assert_matches_plain(random_weight(64, 576, 4, function), cpu.name())
    fine = random_weight(200, 256, 8, function, group_size=64)
    plain = fine.restore()
    assert ((kernels.restore(fine) - plain).abs() <= 2e-5 * plain.abs().amax(1, keepdim=True)).all()


@given(
    rows=st.integers(1, 70),
    columns=st.integers(1, 200),
    group_size=st.sampled_from([None, 8, 24, 32, 40, 96]),
    function=st.sampled_from([None, "asinh"]),
)
def test_any_shape_matches_the_plain_path(rows, columns, group_size, function):
    weight = random_weight(rows, columns, 4, function, group_size, zero=True, column_scale=True)
    assert_matches_plain(weight, cpu.name())


def test_a_product_worked_out_by_hand(path):
    codes = pack(torch.tensor([[0, 15, 5]], dtype=torch.uint8), 4)
    scale = encode_scale(torch.tensor([[0.5]]))
    x = torch.tensor([1.0, 10.0, 100.0])
    assert packed_weight(codes, 4, 3, scale)(x).item() == 0.5 * (-8 + 70 - 300)
    form = torch.tensor([[[0.25, -2.0, 1.0]]]).half().view(torch.int16)
    expected = 0.5 * (0.25 * 111 + math.sinh(-2) + 10 * math.sinh(1) + 100 * math.sinh(-1))
    curved = packed_weight(codes, 4, 3, scale, function="asinh", form=form)
    assert curved(x).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("scale", [0.0, 1e-9, 4000.0])
def test_extreme_scales_and_subnormal_forms(scale):
    weight = random_weight(3, 40, 4, "asinh")
    weight.scale = encode_scale(torch.full((3, 1), scale))
    weight.form = torch.tensor([-3e-7, -2e-5, 6e-6]).half().view(torch.int16).expand(3, 1, 3)
    torch.testing.assert_close(kernels.restore(weight), weight.restore(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_inputs(dtype):
    assert_matches_plain(random_weight(33, 72, 4, "asinh"), cpu.name(), dtype=dtype)


def test_levels_past_the_largest_float16_saturate():
    weight = packed_weight(
        pack(torch.zeros(1, 8, dtype=torch.uint8), 2), 2, 8, encode_scale(torch.tensor([[4e4]]))
    )
    assert weight(torch.eye(8, dtype=torch.float16)).tolist() == [[-65504.0]] * 8


def test_a_large_layer_is_restored_in_blocks(monkeypatch):
    monkeypatch.setattr(kernels, "_CPU_BLOCK", 1000)
    assert_matches_plain(random_weight(53, 100, 3, group_size=32), cpu.name())


def test_threads_change_no_bit_and_come_from_torchs_pool(threads):
    weight, x = random_weight(1001, 520, 4, "asinh"), torch.randn(2, 520)
    threads(1)
    alone, restored = weight(x), kernels.restore(weight)
    threads(3)
    torch.randn(1 << 20).sin()
    before = psutil.Process().num_threads()
    assert torch.equal(weight(x), alone)
    assert torch.equal(kernels.restore(weight), restored)
    assert psutil.Process().num_threads() <= before


@pytest.mark.skipif(sys.platform != "linux", reason="torch's other builds may have no GOMP_parallel")
def test_torchs_openmp_is_found():
    assert rows.OPENMP


def test_nothing_is_kept_between_products():
    weight = random_weight(64, 64, 4, "asinh", column_scale=True)
    before = held_bytes(weight)
    weight(torch.randn(1, 64)), weight(torch.randn(50, 64))
    assert held_bytes(weight) == before


def test_what_the_kernel_cannot_do_takes_another_path():
    weight = random_weight(5, 16, 4)
    x = torch.randn(1, 16, requires_grad=True)
    weight(x).sum().backward()
    torch.testing.assert_close(x.grad[0], weight.restore().sum(0))
    assert weight(torch.empty(0, 16)).shape == (0, 5)
    assert weight(torch.randn(1, 16).double()).dtype == torch.float64
    assert weight.kernel == "plain"
    weight.kernel_choice = "plain"
    assert torch.equal(weight(x), x @ weight.restore().T)
    assert weight.kernel == "plain"


def test_tensors_of_the_wrong_size_are_refused_before_they_are_read():
    weight = random_weight(5, 16, 4)
    with pytest.raises(InputError, match="16 inputs was given 8"):
        weight(torch.randn(2, 8))
    with pytest.raises(InputError, match="bias"):
        weight(torch.randn(16), torch.zeros(4))
    weight.scale = weight.scale[:4]
    with pytest.raises(InputError, match="scale should be"):
        weight(torch.randn(16))


def test_a_kernel_is_compiled_once_for_all_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path))
    script = (
        "import sys, torch; from quant.formats.kernels.cpu import compiler\n"
        "if sys.argv[1] == 'second': del compiler._compile\n"
        "from tests.quant.formats.kernels.weights import random_weight\n"
        "weight = random_weight(3, 8, 4)\n"
        "torch.testing.assert_close(weight(torch.ones(8)), weight.restore().sum(1))"
    )
    for turn in ("first", "second"):
        subprocess.run([sys.executable, "-c", script, turn], check=True, env=os.environ)


def test_a_damaged_or_unwritable_cache_only_costs_a_compilation(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path))
    assert compiler._cached("k", lambda: b"first") == b"first"
    assert compiler._cached("k", lambda: b"unused") == b"first"
    file = tmp_path / "kernels" / "k"
    file.write_bytes(file.read_bytes()[:-1])
    assert compiler._cached("k", lambda: b"second") == b"second"
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(file))
    assert compiler._cached("k", lambda: b"third") == b"third"
