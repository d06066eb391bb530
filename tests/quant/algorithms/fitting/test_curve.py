import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quant.algorithms.fitting.curve import LEARNING_RATE, fit, learning_rate
from quant.algorithms.fitting.curve_problem import Problem
from quant.algorithms.fitting.sums import RowSums
from quant.config.functions import POOL
from quant.config.recipe import RECIPES, parse_recipe
from quant.formats.curved import CurvedFormat
from quant.formats.curves import curve

NAMES = [function.name for function in POOL] + ["log(sin)", "cube(cube(cube))", "tanh(exp)"]


def heavy_rows(seed=0, rows=16, width=200):
    generator = torch.Generator().manual_seed(seed)
    normal, spread = torch.randn(2, rows, width, generator=generator)
    return normal * (0.5 * spread).exp() * 0.02


def fitted(rows, function, recipe, bits=4, seed=0, importance=None):
    problem = Problem(RowSums(rows, importance), curve(function), bits)
    current = fit(problem, parse_recipe(recipe), torch.Generator().manual_seed(seed))
    return CurvedFormat(bits, function=function).table(problem.parameters(current)), current, problem


def brute_error(rows, levels):
    """Each weight's squared distance to its nearest level."""
    return (rows.double()[:, :, None] - levels.double()[:, None]).square().amin(dim=-1)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_error_from_prefix_sums_is_that_of_the_stored_levels(bits, weighted):
    rows = heavy_rows()
    importance = torch.rand(rows.shape, generator=torch.Generator().manual_seed(1)) if weighted else None
    levels, current, problem = fitted(rows, "asinh", "nlr", bits, importance=importance)
    expected = (brute_error(rows, levels) * (1 if importance is None else importance)).sum(dim=1)
    torch.testing.assert_close(current.error * problem.sums.unit.double() ** 2, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("function", NAMES)
@settings(max_examples=6)
@given(bits=st.integers(2, 8), recipe=st.sampled_from(list(RECIPES)), seed=st.integers(0, 99))
def test_levels_are_finite_and_increase(function, bits, recipe, seed):
    ordinary = heavy_rows(seed, rows=3, width=64)
    ones = torch.ones(1, 64)
    extreme = torch.cat(
        [0 * ones, 0.3 * ones, -1e-7 * ones, 60000 * ordinary[:1].sign(), 1e-6 * ordinary[:1]]
    )
    levels, _, _ = fitted(torch.cat([ordinary, extreme]), function, recipe, bits, seed)
    assert levels.isfinite().all()
    assert (levels.diff() >= 0).all()
    assert (levels[:3].diff() > 0).all()
    assert (brute_error(extreme[:3], levels[3:6]).sqrt() <= 2e-3 * extreme[:3].abs()).all()


@pytest.mark.parametrize("factor", [2.0**-20, 2.0**19])
def test_tiny_and_huge_rows_are_fitted_as_well_as_ordinary_ones(factor):
    rows = heavy_rows()
    assert torch.equal(fitted(rows * factor, "log", "nlr")[0], fitted(rows, "log", "nlr")[0] * factor)


@pytest.mark.parametrize("function", ["identity", "sqrt", "exp", "sin", "tanh", "asinh"])
@pytest.mark.parametrize("start", ["", "rnd_"])
def test_each_stage_improves_on_the_one_before_and_harms_no_row(function, start):
    rows = heavy_rows()

    def error(recipe):
        return brute_error(rows, fitted(rows, function, start + recipe)[0]).sum(dim=1)

    for before, after in [("naive", "nlr"), ("naive", "naive_t"), ("nlr", "nlr_t_cos")]:
        given, returned = error(before), error(after)
        assert (returned <= given * (1 + 1e-5)).all()
        assert returned.sum() < given.sum()


def test_ones_covers_the_row_from_f_of_minus_one_to_f_of_one():
    rows = heavy_rows()
    levels, current, _ = fitted(rows, "tanh", "ones_naive")
    assert current.numbers[2:].T.tolist() == [pytest.approx([-0.7616, 0.7616], abs=1e-3)] * len(rows)
    torch.testing.assert_close(levels[:, [0, -1]], torch.stack(rows.aminmax(dim=1), dim=1), rtol=5e-3, atol=0)


@pytest.mark.parametrize(("start", "median", "largest"), [("rnd", 0.5, 1.0), ("norm", 0.6745, 5.0)])
def test_random_starts_follow_their_distribution_and_their_seed(start, median, largest):
    rows = heavy_rows(rows=2000, width=16)
    reach, again, other = (
        fitted(rows, "asinh", f"{start}_naive", seed=s)[1].numbers[3].sinh() for s in (0, 0, 1)
    )
    assert reach.median().item() == pytest.approx(median, abs=0.05)
    assert largest / 2 < reach.max() <= largest * 1.001
    assert torch.equal(reach, again)
    assert not torch.equal(reach, other)


def test_the_search_comes_close_to_a_dense_scan():
    rows, steps = heavy_rows(width=4000), torch.linspace(0, 1, 16)
    rows -= rows.mean(dim=1, keepdim=True)
    scanned = []
    for m in torch.logspace(-3.5, 0, 60):
        lo, hi = ((end / m).asinh()[:, None] for end in rows.aminmax(dim=1))
        scanned.append(brute_error(rows, m * (lo + (hi - lo) * steps).sinh()).sum(dim=1))
    found = brute_error(rows, fitted(rows, "asinh", "naive")[0]).sum()
    assert found < 1.05 * torch.stack(scanned).amin(dim=0).sum()


def test_schedules_differ_as_their_names_say():
    rates = [learning_rate(decay, 0.25) / LEARNING_RATE for decay in ("constant", "lin", "cos")]
    assert rates == pytest.approx([1, 0.75, 0.853553])
    rows = heavy_rows()
    errors = {
        fitted(rows, "asinh", f"ones_naive_t{end}")[1].error.sum().item() for end in ("", "_lin", "_cos")
    }
    assert len(errors) == 3
