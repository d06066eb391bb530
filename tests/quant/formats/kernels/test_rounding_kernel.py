"""The GPTQ kernel against the textbook algorithm: under Triton's interpreter, and on a GPU where there is one."""

from functools import partial

import pytest
import torch

from quant.algorithms import gptq
from tests.quant.algorithms.test_gptq import E2M1, own, problem, signed_levels, textbook
from tests.quant.formats.kernels.interpreter import INTERPRETING, on_each_device, passed_under_the_interpreter

triton = pytest.importorskip("triton")
KINDS = ["shared", "seven codes", "own", "column scales", "column scales by row"]


def case(kind):
    generator = torch.Generator().manual_seed(3)
    levels = signed_levels(codebook=torch.arange(-3.0, 4) if kind == "seven codes" else E2M1)
    if kind == "own":
        levels = own((2 * torch.randn(6, 3, 16, generator=generator)).sort().values)
    rows = {"column scales": 1, "column scales by row": 6}.get(kind)
    return levels, rows and torch.rand(rows, 150, generator=generator) + 0.5


@pytest.mark.skipif(INTERPRETING, reason="this is that run")
def test_the_check_passes_under_the_interpreter():
    assert passed_under_the_interpreter(__file__, "textbook") == len(KINDS) + 2


@on_each_device
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_the_textbook_algorithm(kind, device, monkeypatch):
    from quant.formats.kernels.gpu.rounding import round_block

    monkeypatch.setattr(gptq, "_block_rounder", lambda columns: partial(round_block, columns))
    (weight, hessian), (levels, scale) = problem(), case(kind)
    tables = levels.scale[..., None] * levels.codebook + levels.offset[..., None]
    expected = textbook(
        weight, hessian, lambda j: tables[:, j // 64] * (1 if scale is None else scale[:, j, None])
    )
    there = type(levels)(*(part.to(device) for part in levels))
    factor = gptq.HessianFactor.of(hessian.to(device))
    found = factor.round(weight.to(device), there, 64, None if scale is None else scale.to(device))
    assert torch.equal(found.cpu(), expected)


@on_each_device
@pytest.mark.parametrize("kind", ["own", "column scales"])
def test_each_of_several_experts_gets_the_textbook_algorithm(kind, device, monkeypatch):
    from quant.formats.kernels.gpu.rounding import round_block

    monkeypatch.setattr(gptq, "_block_rounder", lambda columns: partial(round_block, columns))
    (weight, hessian), (levels, scale) = problem(), case(kind)
    # The second has other weights, levels and scales, and rounds its columns in another order.
    weights, hessians = torch.stack([weight, weight.flip(0)]), torch.stack([hessian, hessian.flip(0, 1)])
    both = [levels, levels._replace(scale=0.75 * levels.scale.flip(1), offset=levels.offset.flip(0))]
    scales = None if scale is None else torch.stack([scale, scale.flip(1)])
    there = type(levels)(*(part.to(device) for part in type(levels).stacked(both)))
    factor = gptq.HessianFactor.of(hessians.to(device))
    found = factor.round(weights.to(device), there, 64, None if scales is None else scales.to(device))
    for n, each in enumerate(both):
        tables = each.scale[..., None] * each.codebook + each.offset[..., None]

        def levels_of(j, n=n, tables=tables):
            return tables[:, j // 64] * (1 if scales is None else scales[n, :, j, None])

        assert torch.equal(found[n].cpu(), textbook(weights[n], hessians[n], levels_of))


@pytest.mark.skipif(INTERPRETING, reason="the interpreter compiles nothing")
@pytest.mark.parametrize(
    ("capability", "kind"), [(80, "own"), (90, "shared"), (90, "column scales"), (80, KINDS[-1])]
)
def test_it_compiles_for_a100_and_h100(capability, kind, monkeypatch, tmp_path):
    from quant.formats.kernels.gpu.assembly import assemble
    from quant.formats.kernels.gpu.rounding import rounding_call

    calls = []

    def note(columns, *block):
        columns.codes.zero_()
        calls.append(rounding_call(columns, *block))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gptq, "_block_rounder", lambda columns: partial(note, columns))
    (weight, hessian), (levels, scale) = problem(), case(kind)
    gptq.HessianFactor.of(hessian).round(weight, levels, 64, scale)
    assert len(calls) == 3  # for 150 columns
    assert assemble(calls[0], capability).spilled_bytes == 0
