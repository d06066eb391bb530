import pytest
import torch

from quant.algorithms.gptq import HessianFactor, output_error
from quant.formats.levels import Levels

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.25, -0.5, -1, -1.5, -2, -3, -4, -6])


def own(tables):
    return Levels(tables, torch.ones(tables.shape[:2]), torch.zeros(tables.shape[:2]))


def problem(rows=6, columns=150):
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(columns, columns, generator=generator) * torch.logspace(0, -1.5, columns)[:, None]
    inputs = torch.randn(1000, columns, generator=generator) @ mixing
    return torch.randn(rows, columns, generator=generator), inputs.T @ inputs / len(inputs)


def textbook(weight, hessian, levels_of):
    """Optimal brain quantization, one column at a time, in float64."""
    weight = weight.double().clone()
    inverse = torch.linalg.inv(hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(len(hessian)))
    codes = torch.zeros(weight.shape, dtype=torch.uint8)
    for column in hessian.diagonal().argsort(descending=True).tolist():
        levels = levels_of(column).double()
        code = (levels - weight[:, column, None]).abs().argmin(dim=1)
        error = weight[:, column] - levels.gather(1, code[:, None])[:, 0]
        weight -= torch.outer(error, inverse[column] / inverse[column, column])
        inverse = inverse - torch.outer(inverse[:, column], inverse[column]) / inverse[column, column]
        codes[:, column] = code
    return codes


@pytest.mark.parametrize("scaled", [False, True])
def test_rounding_is_the_textbook_algorithm_on_uneven_levels_in_groups(scaled):
    weight, hessian = problem()
    generator = torch.Generator().manual_seed(1)
    levels = (2 * torch.randn(6, 3, 16, generator=generator)).sort().values
    scale = torch.rand(1, 150, generator=generator) + 0.5 if scaled else None
    expected = textbook(weight, hessian, lambda j: levels[:, j // 64] * (scale[0, j] if scaled else 1))
    assert torch.equal(HessianFactor.of(hessian).round(weight, own(levels), 64, scale), expected)


def signed_levels(rows=6, codebook=E2M1):
    scale, offset = torch.randn(2, rows, 3, generator=torch.Generator().manual_seed(2))
    return Levels(codebook, scale, 0.2 * offset)


@pytest.mark.parametrize("codebook", [E2M1, torch.arange(-3.0, 4)])
def test_a_codebook_in_any_order_takes_scales_of_either_sign_and_offsets(codebook):
    (weight, hessian), levels = problem(), signed_levels(codebook=codebook)
    tables = levels.scale[..., None] * codebook + levels.offset[..., None]
    expected = textbook(weight, hessian, lambda j: tables[:, j // 64])
    assert torch.equal(HessianFactor.of(hessian).round(weight, levels, 64), expected)


def test_the_factor_solves_with_the_damped_hessian():
    matrix, hessian = problem()
    damped = hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(150)
    expected = matrix.double() @ damped.inverse()
    torch.testing.assert_close(
        HessianFactor.of(hessian).solve(matrix), expected.float(), rtol=1e-3, atol=1e-4
    )


def test_it_lowers_output_error_and_is_plain_rounding_without_data():
    weight, hessian = problem()
    levels = torch.linspace(-4, 4, 16)
    nearest = (weight[..., None] - levels).abs().argmin(dim=-1)
    tables = Levels(levels, torch.ones(6, 1), torch.zeros(6, 1))
    spread = HessianFactor.of(hessian).round(weight, tables, 150).long()
    errors = [output_error(levels[codes] - weight, hessian).sum() for codes in (spread, nearest)]
    assert errors[0] < 0.5 * errors[1]
    assert torch.equal(HessianFactor.of(0 * hessian).round(weight, tables, 150).long(), nearest)
