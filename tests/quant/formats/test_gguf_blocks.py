import gguf
import numpy as np
import pytest
import torch

from quant.algorithms.fitting.least_squares import least_squares
from quant.config.gguf_types import BLOCK_TYPES, GRID_TYPES
from quant.formats.gguf import GGUF_FORMATS
from quant.formats.levels import grouped

each_type = pytest.mark.parametrize("name", BLOCK_TYPES)


def matrix():
    normal, spread = torch.randn(2, 40, 512, generator=torch.Generator().manual_seed(0))
    return 0.02 * normal * (0.4 * spread).exp()


def stored(name, weight, fitted=True):
    format = GGUF_FORMATS[name]
    groups = grouped(weight, format.group_size)
    if fitted:
        parameters = least_squares(format, groups, torch.ones_like(groups[:1]))
    else:
        parameters = format.covering(groups.amin(-1), groups.amax(-1))
    codes = format.nearest(groups, parameters).flatten(1)
    return format.stored(weight.shape[1], format.encode(codes, parameters)), format.matrix(codes, parameters)


def theirs(blocks, name):
    return torch.from_numpy(gguf.quants.dequantize(np.asarray(blocks), gguf.GGMLQuantizationType[name]))


@each_type
@pytest.mark.parametrize("fitted", [True, False])
def test_the_gguf_package_decodes_our_bytes_to_exactly_our_weights(name, fitted):
    weight = matrix()
    weight[0], weight[1], weight[2], weight[3], weight[4] = (
        0,
        0.5,
        -3,
        1e-7 * weight[3].sign(),
        6e4 * weight[4].sign(),
    )
    weight[5, 7] = 6e4
    found, meant = stored(name, weight, fitted)
    assert torch.equal(theirs(found.blocks, name), meant)
    assert torch.equal(found.restore(), meant)
    errors = (meant - weight).norm(dim=1) / (weight.norm(dim=1) + 1e-3)
    if name in GRID_TYPES:  # a grid has no point for eight equal weights, nor a zero beside an outlier
        errors = errors[6:]
    assert errors.max() < 2.6 / 2**found.bits + 0.01


@each_type
def test_we_decode_any_bytes_as_the_gguf_package_does(name):
    format = GGUF_FORMATS[name]
    blocks = torch.randint(
        256, (9, format.row_bytes(512)), dtype=torch.uint8, generator=torch.Generator().manual_seed(1)
    )
    blocks[(blocks == 128) | (blocks % 128 > 123)] = 5  # we never write −128, or a float16 that is not finite
    if name == "IQ1_M":  # its float16 lies in the upper halves of four bytes
        blocks.view(9, 2, -1)[..., -1] &= 0xBF
    assert torch.equal(format.stored(512, {"blocks": blocks}).restore(), theirs(blocks, name))


@pytest.mark.parametrize("name", GRID_TYPES)
def test_any_bytes_of_a_grid_are_encoded_again_as_they_were(name):
    format, generator = GGUF_FORMATS[name], torch.Generator().manual_seed(2)
    blocks = torch.randint(256, (200, format.row_bytes(512)), dtype=torch.uint8, generator=generator)
    blocks = blocks[theirs(blocks, name).isfinite().all(dim=1)]
    assert torch.equal(format.encode(*format.decode({"blocks": blocks}, 512))["blocks"], blocks)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_fitting_beats_the_gguf_packages_own_encoder(name):
    weight = matrix()
    plain = theirs(gguf.quants.quantize(weight.numpy(), gguf.GGMLQuantizationType[name]), name)
    assert (stored(name, weight)[1] - weight).norm() < 0.98 * (plain - weight).norm()
