"""Chooses how much is added to a Hessian's diagonal, by the error that GPTQ would leave on held-out inputs.

A Hessian from few tokens, or from one kind of text, holds correlations that other text lacks. GPTQ then moves error
into directions that only seem free. The more is added, the closer it comes to plain rounding.
"""

import torch
from torch import Tensor

from quant.algorithms.gptq import FIRST_ROWS, HessianFactor, check_finite, columns_at, diagonal_of, rows_at

# In units of the diagonal's median. Its mean can be hundreds of times that, for the sake of a few huge inputs.
_SHRINKAGES = (1000.0, 30.0, 10.0, 5.0, 2.5, 1.2, 0.6, 0.3, 0.1, 0.02)
_UNCHECKED = 1.0  # where nothing is held out
_TRIED_COLUMNS = 1024
_NOISE = 0.08  # about the relative error with which one held-out row tells two shrinkages apart


def factor_for(hessian: Tensor, held_out: Tensor | None, damping: float | None = None) -> HessianFactor:
    """The factor with a fixed `damping`, or else with the shrinkage that suits the rows of a `Sketch`.

    Several experts along a first axis each get their own.
    """
    check_finite(hessian)
    if damping is not None:
        factor = HessianFactor.of(hessian, damping)
    else:
        diagonal = diagonal_of(hessian)
        mean, median = diagonal.mean(dim=-1, keepdim=True), diagonal.median(dim=-1, keepdim=True).values
        unit = torch.where(mean > 0, median.clamp(min=1e-5 * mean), 1.0)
        share = _UNCHECKED if held_out is None else _best_share(hessian, unit, held_out[..., FIRST_ROWS:, :])
        factor = HessianFactor.with_diagonal(hessian, diagonal + share * unit)
    return factor if held_out is None else factor.checked_on(held_out)


def _best_share(hessian: Tensor, unit: Tensor, held_out: Tensor) -> Tensor:
    """The strongest shrinkage that is nearly the best, since later text is less like calibration than this is.

    Factoring a wide Hessian for each would take too long, so they are tried on an even sample of its columns. A
    column is then regressed on fewer others, and needs less shrinkage by about the root of that ratio. Large columns
    count relative to their size, or the one that happens to be in the sample would decide.
    """
    step = -(-hessian.shape[-1] // _TRIED_COLUMNS)
    columns = diagonal_of(hessian).argsort(stable=True)[..., step // 2 :: step]
    sample, inputs = columns_at(rows_at(hessian, columns), columns), columns_at(held_out, columns).mT
    weights, errors = 1 / diagonal_of(sample).clamp(min=unit), []
    for share in _SHRINKAGES:
        shrunk = sample.clone()
        diagonal_of(shrunk).add_(share / step**0.5 * unit)
        lower, failed = torch.linalg.cholesky_ex(shrunk)
        left = torch.linalg.solve_triangular(lower, inputs, upper=False).square().sum(dim=-1)
        error = torch.linalg.vecdot(left * diagonal_of(lower).square(), weights)
        errors.append(torch.where(failed > 0, torch.inf, error))
    found = torch.stack(errors, dim=-1)
    rows = held_out.any(dim=-1).sum(dim=-1, keepdim=True).clamp(min=1)  # experts' rows are padded with zeros
    near = found <= (1 + _NOISE / rows.sqrt()) * found.amin(dim=-1, keepdim=True)
    shares = torch.tensor(_SHRINKAGES, device="cpu").to(hessian.device, non_blocking=True)
    return shares[near.byte().argmax(dim=-1, keepdim=True)]
