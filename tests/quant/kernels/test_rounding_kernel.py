"""The GPTQ kernel against the textbook algorithm: under Triton's interpreter, and on a GPU where there is one."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from quant import rounding
from tests.quant.test_rounding import E2M1, own, problem, signed_levels, textbook

triton = pytest.importorskip("triton")
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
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
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "textbook"]
    done = subprocess.run(
        command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert f"{len(KINDS)} passed" in done.stdout, done.stdout[-5000:]


@pytest.mark.parametrize("device", ["cpu"] if INTERPRETING else [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_the_textbook_algorithm(kind, device, monkeypatch):
    from quant.kernels.gpu.rounding import round_block

    monkeypatch.setattr(rounding, "_block_rounder", lambda columns: partial(round_block, columns))
    (weight, hessian), (levels, scale) = problem(), case(kind)
    tables = levels.scale[..., None] * levels.codebook + levels.offset[..., None]
    expected = textbook(
        weight, hessian, lambda j: tables[:, j // 64] * (1 if scale is None else scale[:, j, None])
    )
    there = type(levels)(*(part.to(device) for part in levels))
    feedback = rounding.Feedback.factor(hessian.to(device))
    found = feedback.round(weight.to(device), there, 64, None if scale is None else scale.to(device))
    assert torch.equal(found.cpu(), expected)
