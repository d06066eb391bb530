import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quant.config.functions import POOL, canonical, method_label
from quant.errors import InputError
from quant.formats.curves import curve

FORMULAS = {
    "identity": lambda x: x,
    "square": lambda x: x**2,
    "cube": lambda x: x**3,
    "sqrt": math.sqrt,
    "cbrt": math.cbrt,
    "exp": lambda x: math.exp(x) - 1,
    "log": lambda x: math.log(1 + x),
    "sin": math.sin,
    "cos": lambda x: 1 - math.cos(x),
    "tan": math.tan,
    "sinh": math.sinh,
    "cosh": lambda x: math.cosh(x) - 1,
    "tanh": math.tanh,
    "asin": math.asin,
    "atan": math.atan,
    "asinh": math.asinh,
    "acosh": lambda x: math.acosh(1 + x),
    "atanh": math.atanh,
    "erf": math.erf,
}


def test_the_ids_are_fixed():
    assert [(function.id, function.name) for function in POOL] == list(enumerate(FORMULAS))


@pytest.mark.parametrize("name", FORMULAS)
def test_each_function_is_its_formula_mirrored(name):
    x = torch.tensor([0.0, 0.1, 0.5, 0.9], dtype=torch.float64)
    expected = [FORMULAS[name](value) for value in x.tolist()]
    assert curve(name).forward(x).tolist() == pytest.approx(expected)
    assert curve(name).forward(-x).tolist() == pytest.approx([-value for value in expected])


def test_a_composition_applies_the_inner_function_first():
    assert curve("log(sin)").forward(torch.tensor(0.5)).item() == pytest.approx(math.log1p(math.sin(0.5)))


@pytest.mark.parametrize("outer", FORMULAS)
@given(inner=st.lists(st.sampled_from(list(FORMULAS)), max_size=3))
def test_inverse_undoes_forward_and_is_finite_up_to_the_top(outer, inner):
    found = curve("(".join([outer, *inner]) + ")" * len(inner))
    x = torch.linspace(0.3, 1, 9, dtype=torch.float64) * found.max_reach
    assert found.inverse(found.forward(x)).tolist() == pytest.approx(x.tolist(), rel=1e-6)
    values = found.inverse(torch.linspace(-found.top, found.top, 64))
    assert values.isfinite().all()
    assert (values.diff() >= 0).all()


@pytest.mark.parametrize(
    ("spelling", "label"),
    [
        ("ASinh", "comb_15"),
        ("comb_3", "comb_3"),
        ("log( sin )", "comb_log(sin)"),
        ("log(identity)", "comb_6"),
    ],
)
def test_spellings_of_a_function_are_one(spelling, label):
    assert method_label(canonical(spelling)) == label


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("asihn", "did you mean 'asin"),
        ("comb_19", "comb_0 to comb_18"),
        ("log(sin", "nest names"),
        ("log(" * 100_000, "at most 4"),
    ],
    ids=["typo", "id", "bracket", "deep"],
)
def test_bad_functions_are_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        canonical(text)
