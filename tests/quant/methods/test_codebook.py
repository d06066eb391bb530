import numpy as np
import pytest
import torch
from torch import nn

from quant import quantize
from quant.errors import InputError
from quant.methods.codebook import clipped
from quant.models.memory import held_bytes


def layer(rows=24, columns=100):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(columns, rows))
    model[0].weight.data = torch.randn(rows, columns)
    return model


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("group_size", [None, 32])
def test_woq_is_its_definition(bits, group_size):
    model = layer()
    weight, h = model[0].weight.detach().numpy(), np.float32((2**bits - 1) / 2)
    expected = []
    for group in np.split(weight, range(group_size or 100, 100, group_size or 100), axis=1):
        largest = np.abs(group).max(axis=1, keepdims=True)
        expected.append(
            np.rint(group / largest * h).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) * largest / h
        )
    restored = quantize(model, "woq", bits=bits, group_size=group_size)[0].weight
    np.testing.assert_allclose(restored, np.hstack(expected), rtol=2**-10)  # the step is kept in 16 bits


def test_asymmetric_woq_spends_its_levels_on_the_rows_range():
    model = layer()
    weight = model[0].weight.data.abs_()
    restored = quantize(model, "woq", bits=3, symmetric=False)[0].weight
    step = weight.amax(dim=1, keepdim=True) / 7
    assert ((restored - weight).abs() <= 0.51 * step).all()


@pytest.mark.parametrize("clip", [0.001, 0.01, 0.2, 1 / 99])
def test_clip_is_numpys_interpolated_quantile(clip):
    weight = layer()[0].weight.detach()
    limit = np.quantile(weight.abs().numpy(), 1 - clip, axis=1, keepdims=True)
    np.testing.assert_allclose(clipped(weight, clip), weight.numpy().clip(-limit, limit), rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "row_bits"), [({"method": "woq"}, 16), ({"method": "comb", "function": "erf"}, 64)]
)
@pytest.mark.parametrize("bits", [2, 5, 8])
def test_a_row_holds_its_codes_and_a_few_numbers(settings, row_bits, bits):
    stored = quantize(layer(columns=576), bits=bits, **settings)[0].stored
    assert 8 * held_bytes(stored) == 24 * (576 * bits + row_bits)


@pytest.mark.parametrize("settings", [{}, {"group_size": 48}, {"clip": 0.02}])
def test_comb_rounds_to_the_nearest_level_and_beats_woq(settings):
    model = layer()
    weight = clipped(model[0].weight.detach(), settings.get("clip", 0))
    ours = quantize(model, "comb", function="asinh", bits=4, **settings)[0]
    levels = ours.stored.format.table(ours.stored.decoded()[1]).repeat_interleave(
        ours.stored.group_size, dim=1
    )[:, :100]
    torch.testing.assert_close((ours.weight - weight).abs(), (levels - weight[..., None]).abs().amin(dim=-1))
    plain = quantize(model, "woq", bits=4, **settings)[0]
    assert (ours.weight - weight).norm() < (plain.weight - weight).norm()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"bits": 9}, "did you mean 8"),
        ({"method": "wok", "bits": 4}, "did you mean 'woq'"),
        ({"bits": 4, "function": "asinh"}, "does not take function"),
        ({"method": "comb", "bits": 4}, "needs a function"),
        ({"bits": 4, "rounding": "gptq"}, "needs `calibration`"),
        ({"bits": 4, "target_bits": 4}, "not both"),
    ],
)
def test_bad_settings_name_their_cause(settings, cause):
    with pytest.raises(InputError, match=cause):
        quantize(layer(), **settings)
