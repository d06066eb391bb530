import dataclasses

import gguf
import pytest
import torch

from quant.algorithms.fitting.least_squares import least_squares
from quant.algorithms.gptq import HessianFactor, output_error
from quant.algorithms.vector_rounding import round_vectors
from quant.config.gguf_types import GRID_TYPES
from quant.formats import vectors
from quant.formats.gguf import GGUF_FORMATS
from quant.formats.levels import grouped


def problem(*experts, seed=0):
    """Weights, and the Hessian of inputs that are correlated and of unequal sizes."""
    generator = torch.Generator().manual_seed(seed)
    weight, mixing, sizes = (torch.randn(*experts, rows, 512, generator=generator) for rows in (12, 64, 1))
    hessian = (mixing.mT @ mixing / 64 + 0.1 * torch.eye(512)) * (0.5 * (sizes + sizes.mT)).exp()
    return 0.02 * weight, hessian


@pytest.mark.parametrize("name", ["IQ3_S", "IQ2_S", "IQ1_M", "IQ1_S"])
def test_the_search_finds_the_scale_and_points_that_trying_all_finds(monkeypatch, name):
    monkeypatch.setattr(vectors, "_MOST_SCORES_ON_CPU", 1 << 15)
    format, generator, decoder = (
        GGUF_FORMATS[name],
        torch.Generator().manual_seed(0),
        getattr(gguf.quants, name),
    )
    decoder.init_grid()
    points = torch.tensor(decoder.grid[0, 0])
    groups = torch.randn(3, 5, format.group_size, generator=generator)
    importance = torch.rand(1, 5, format.group_size, generator=generator)
    scales = (0.5 + torch.rand(3, 5, 4, generator=generator)) / points.square().mean().sqrt()

    codes, tries = vectors.nearest_points(format, groups, importance, scales)
    values = torch.tensor(format.codebook())[codes.long()] * scales.gather(-1, tries[..., None])
    found = ((values - groups).square() * importance).sum(dim=-1)

    shifts = torch.tensor([0.125, -0.125] if name.startswith("IQ1") else [0.0])
    x, w = (
        part.unflatten(-1, (-1, points.shape[1]))[:, :, None, None, :, None]
        for part in (groups if name.startswith("IQ1") else groups.abs(), importance)
    )
    tried = scales[..., None, None, None, None] * (points + shifts[:, None, None, None])
    least = ((tried - x).square() * w).sum(dim=-1).amin(dim=-1)  # [rows, groups, scales, shifts, vectors]
    totals = least.amin(dim=3).sum(dim=-1) if name == "IQ1_M" else least.sum(dim=-1).amin(dim=3)
    torch.testing.assert_close(found, totals.amin(dim=-1), rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", GRID_TYPES)
def test_weights_and_then_feedback_each_lower_the_output_error(name):
    format, (weight, hessian) = GGUF_FORMATS[name], problem()
    groups, found = grouped(weight, format.group_size), []
    for importance in (torch.ones(1, 512), hessian.diagonal()[None]):
        parameters = least_squares(format, groups, grouped(importance, format.group_size))
        found.append((format.nearest(groups, parameters).flatten(1), parameters))
    found.append(round_vectors(format, weight, hessian, HessianFactor.of(hessian))[::-1])
    even, weighted, fed_back = (
        output_error(format.stored(512, format.encode(*each)).restore() - weight, hessian).sum()
        for each in found
    )
    assert fed_back < 0.6 * weighted and weighted < 0.9 * even


def test_it_reads_nothing_of_a_factor_where_the_statistics_keep_the_hessian():
    format, (weight, hessian) = GGUF_FORMATS["IQ3_XXS"], problem()
    factor = HessianFactor.of(hessian)
    shared = dataclasses.replace(factor, carry=factor.carry.tril(-1) + hessian.triu())
    assert torch.equal(*(round_vectors(format, weight, hessian, each)[1] for each in (factor, shared)))


@pytest.mark.parametrize("scaled", [False, True])
def test_a_batch_of_experts_is_rounded_as_each_would_be_alone(scaled):
    format, (weight, hessian) = GGUF_FORMATS["IQ2_XS"], problem(3)
    scale = 0.5 + torch.rand(3, 1, 512, generator=torch.Generator().manual_seed(1)) if scaled else None
    parameters, codes = round_vectors(format, weight, hessian, HessianFactor.of(hessian), scale)
    together = format.matrix(codes.flatten(0, 1), parameters).view_as(weight)
    for expert, own in enumerate(hessian):
        column_scale = scale[expert] if scaled else None
        parameters, codes = round_vectors(format, weight[expert], own, HessianFactor.of(own), column_scale)
        alone = format.matrix(codes, parameters)
        assert (alone == together[expert]).float().mean() > 0.9
        assert (alone * (column_scale if scaled else 1) - weight[expert]).norm() < 0.8 * weight[expert].norm()
