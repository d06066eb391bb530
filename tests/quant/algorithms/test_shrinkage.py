"""Shrinkage and held-out costs, against errors that are measured on plenty of fresh samples."""

import pytest
import torch

from quant.algorithms.calibration.held_out import Sketch, divided
from quant.algorithms.gptq import FIRST_ROWS, HessianFactor, output_error
from quant.algorithms.shrinkage import factor_for
from quant.config import MethodConfig
from quant.methods.contract import Job, method_class
from quant.models.layers import Layer


def source(columns, seed=0, strength=1.0):
    """Draws inputs that have a few shared directions above their own noise."""
    generator = torch.Generator().manual_seed(seed)
    mixing = strength * torch.randn(16, columns, generator=generator) / 4
    return lambda count: (
        torch.randn(count, 16, generator=generator) @ mixing
        + torch.randn(count, columns, generator=generator)
    )


def moment(inputs):
    return inputs.T @ inputs / len(inputs)


def sketched(inputs):
    sketch = Sketch(inputs.shape[-1], torch.device("cpu"))
    sketch.add(inputs)
    return sketch.rows()


def true_cost(factor, fresh):
    """Row j is the change in the weights that a unit error in column j leaves, once GPTQ has made up for it."""
    changes = torch.linalg.inv(factor.carry).T[:, factor.order.argsort()]
    return output_error(changes, fresh).sum().item()


@pytest.mark.parametrize(("columns", "tokens"), [(96, 110), (96, 5000), (1100, 900)])
def test_the_chosen_shrinkage_is_nearly_the_best_on_fresh_samples(columns, tokens):
    draw = source(columns)
    hessian, fresh = moment(draw(tokens)), moment(draw(8000))
    factor = factor_for(hessian, sketched(draw(1000)))
    fixed = {
        damping: true_cost(HessianFactor.of(hessian, damping), fresh) for damping in (0.01, 0.1, 0.3, 1, 3)
    }
    assert true_cost(factor, fresh) < 1.04 * min(fixed.values())
    assert factor.expected_costs.sum().item() == pytest.approx(true_cost(factor, fresh), rel=0.05)
    assert (true_cost(factor, fresh) < 0.8 * fixed[0.01]) == (tokens < 2 * columns)


def test_huge_first_tokens_do_not_damp_the_other_columns_into_plain_rounding():
    draw, huge = source(96), [5, 40]
    seen, held_out = draw(2000).view(20, 100, 96), draw(400).view(4, 100, 96)
    seen[:, 0, huge] = held_out[:, 0, huge] = 3000
    hessian, rows = moment(seen.flatten(0, 1)), sketched(held_out)
    plain = moment(held_out[:, 1:].flatten(0, 1)).diagonal()
    chosen, usual = (factor_for(hessian, rows, damping).expected_costs[1] / plain for damping in (None, 0.01))
    assert chosen.median() < 0.7 and usual.median() > 0.85


def test_a_fixed_damping_is_the_textbooks_whatever_is_held_out():
    draw = source(40)
    hessian = moment(draw(50))
    assert torch.equal(factor_for(hessian, sketched(draw(99)), 0.01).carry, HessianFactor.of(hessian).carry)


def test_a_sketch_is_exact_for_few_tokens_and_keeps_first_tokens_apart():
    inputs = source(12)(4 * 30).view(4, 30, 12)
    rows = sketched(inputs)
    torch.testing.assert_close(rows.T @ rows, moment(inputs.flatten(0, 1)))
    torch.testing.assert_close(rows[:FIRST_ROWS].T @ rows[:FIRST_ROWS], moment(inputs[:, 0]) / 30)


@pytest.mark.parametrize(
    ("sizes", "held"), [([1], []), ([2], [1]), ([3, 1, 13], [0, 8, 16]), ([8, 8], [7, 15])]
)
def test_one_window_in_eight_is_held_out(sizes, held):
    batches = [{"input_ids": ids[:, None]} for ids in torch.arange(sum(sizes)).split(sizes)]
    fitted, out = ([int(n) for batch in part for n in batch["input_ids"]] for part in divided(batches))
    assert (out, sorted(fitted + out)) == (held, list(range(sum(sizes))))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("scales", [{}, {"column_scales": True, "weighted": True}])
def test_gptq_never_leaves_a_layer_worse_than_plain_rounding_on_held_out_inputs(seed, scales):
    # The held-out inputs share none of calibration's directions, and the factor is made as if they did.
    hessian, held_out = moment(source(64, seed, 4)(70)), sketched(source(64, seed + 100)(200))
    factor = HessianFactor.of(hessian).checked_on(held_out)
    weight = torch.randn(48, 64, generator=torch.Generator().manual_seed(seed))

    def error(**settings):
        config = MethodConfig(method="woq", bits=3, group_size=32, **scales, **settings)
        method = method_class(config)(config, torch.device("cpu"), torch.float32)
        stored = method.quantize(Job(Layer("a", "a", "linear", 48, 64), weight, 3, hessian, factor))
        return ((stored.restore() - weight) @ held_out.T).square().sum().item()

    assert error(rounding="gptq") <= (1.1 if scales else 1.0) * error() < error(rounding="gptq", damping=0.01)
