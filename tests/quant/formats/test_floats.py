"""The rounding of small floating-point numbers, against compressed-tensors' own."""

import pytest
import torch

from quant.formats.activations import rounded, static_scale
from quant.formats.floats import Fp8Format, Mxfp4Format, Nvfp4Format, to_e2m1

X = torch.randn(3, 5, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 1, 64)


def test_a_tie_between_two_fp4_numbers_goes_to_the_even_one():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 100])
    assert to_e2m1(ties).tolist() == (-to_e2m1(-ties)).tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


def test_the_fp8_codebook_is_torchs():
    numbers = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    assert torch.equal(torch.tensor(Fp8Format().codebook())[numbers.isfinite()], numbers[numbers.isfinite()])


@pytest.mark.parametrize("format", [Fp8Format(), Mxfp4Format(), Nvfp4Format.holding(3.0)])
def test_every_code_is_restored_alike_by_both_paths(format):
    codes = torch.arange(256).remainder(2**format.bits).to(torch.uint8).expand(2, -1)
    ends = torch.rand(2, 256 // (format.group_size or 256)) + 1
    parameters = format.covering(-ends, ends)
    stored = format.stored(256, format.encode(codes, parameters))
    assert torch.equal(stored.restore(), format.matrix(codes, parameters))
    assert torch.equal(stored.restore(), stored.restore_plain())


@pytest.mark.parametrize("number, preset", [("nvfp4", "NVFP4"), ("mxfp4", "MXFP4"), ("fp8", "FP8_DYNAMIC")])
def test_activations_are_rounded_as_compressed_tensors_rounds_them(number, preset):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    args = library.preset_name_to_scheme(preset, ["Linear"]).input_activations
    whole = static_scale(number, X.abs().max(), torch.bfloat16) if number == "nvfp4" else None
    scale, zero = compute_dynamic_scales_and_zp(X, args, None, whole)
    torch.testing.assert_close(rounded(X, number, whole), library.fake_quantize(X, scale, zero, args, whole))


def test_int8_has_a_scale_for_each_token_or_saturates_at_a_static_one():
    x = torch.tensor([[254, -3.2, 0.9], [0, 0, 0], [-1.27, 0.014, 0]])
    torch.testing.assert_close(rounded(x, "int8"), torch.tensor([[254, -4, 0], [0, 0, 0], [-1.27, 0.01, 0]]))
    assert rounded(x, "int8", torch.tensor([0.5])).tolist() == [[63.5, -3, 1], [0, 0, 0], [-1.5, 0, 0]]
