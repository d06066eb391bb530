import pytest
import torch

from quant.algorithms.fitting.sums import plain_split
from quant.formats.kernels.cpu.split import compiled_split


def prefix(values):
    return torch.nn.functional.pad(values.double().cumsum(1), (1, 0))


@pytest.mark.parametrize("width", [1, 2, 3, 7, 8, 64, 65, 576, 1100])
@pytest.mark.parametrize("count", [2, 4, 16, 32, 256])
def test_the_compiled_split_is_torchs_bit_for_bit(width, count):
    generator = torch.Generator().manual_seed(width * count)
    rows, levels = (torch.randn(300, n, generator=generator).sort().values for n in (width, count))
    # Weights that repeat and lie on edges, and the tables that a wild step of a fit can try.
    rows[:100], levels[:100] = rows[:100].mul(2).round() / 2, levels[:100].round()
    levels[100, -1], levels[101, 0], levels[102, 1], levels[103] = torch.inf, -torch.inf, torch.nan, 0
    levels[104] = levels[104].flip(0)
    importance = torch.rand(rows.shape, generator=generator)
    for masses in (None, prefix(importance)):
        arguments = rows, levels, masses, prefix(rows * importance)
        for ours, torchs in zip(compiled_split(*arguments), plain_split(*arguments), strict=True):
            assert torch.equal(ours, torchs)


def test_each_weight_goes_to_its_nearest_level():
    rows, levels = torch.tensor([[-3.0, -1, 0.25, 0.75, 2, 9]]), torch.tensor([[-2.0, 0.5, 1.5, 100]])
    mass, moment = compiled_split(rows, levels, None, prefix(rows))
    assert (mass.tolist(), moment.tolist()) == ([[2, 2, 2, 0]], [[-4, 1, 11, 0]])


def test_sums_of_another_shape_are_refused_before_they_are_read():
    rows = torch.zeros(2, 8)
    with pytest.raises(ValueError, match="expected contiguous"):
        compiled_split(rows, torch.zeros(2, 4), None, rows.double())
