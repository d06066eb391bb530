"""Chooses how far a Hessian is shrunk toward its diagonal, by the error that GPTQ would leave on held-out inputs.

A Hessian from few tokens, or from one kind of text, holds correlations that other text lacks. GPTQ then moves error
into directions that only seem free. Shrunk all the way, it is plain rounding.
"""

from dataclasses import replace

import torch
from torch import Tensor

from quant.algorithms.gptq import HessianFactor, check_finite

_SHRINKAGES = (10.0, 3.0, 1.0, 0.5, 0.25, 0.1, 0.03)  # as shares of each entry of the diagonal
_UNCHECKED = 0.5  # where nothing is held out
_FLOOR = 1e-3  # of the median entry, for columns that calibration leaves at zero
_TRIED_COLUMNS = 1024
_NEAR = 1.02


def factor_for(hessian: Tensor, held_out: Tensor | None, damping: float | None = None) -> HessianFactor:
    """The factor with a fixed `damping`, or else with the shrinkage that suits the held-out inputs [rows, columns]."""
    check_finite(hessian)
    if damping is not None:
        factor = HessianFactor.of(hessian, damping)
    else:
        diagonal = hessian.diagonal()
        unit = torch.where(
            diagonal.mean() > 0, diagonal + _FLOOR * diagonal.median() + 1e-8 * diagonal.mean(), 1.0
        )
        share = _UNCHECKED if held_out is None else _best_share(hessian, unit, held_out)
        factor = HessianFactor.with_diagonal(hessian, diagonal + share * unit)
    if held_out is None:
        return factor
    return replace(factor, held_out=held_out, held_out_cost=factor.cost_on(held_out))


def _best_share(hessian: Tensor, unit: Tensor, held_out: Tensor) -> Tensor:
    """The strongest shrinkage that is nearly the best, since later text is less like calibration than this is.

    Factoring a wide Hessian for each would take too long, so they are tried on an even sample of its columns. A
    column is then regressed on fewer others, for which proportionally less shrinkage is right.
    """
    step = -(-len(hessian) // _TRIED_COLUMNS)
    columns = hessian.diagonal().argsort(stable=True)[(len(hessian) - 1) % step :: step]
    shares = torch.tensor(_SHRINKAGES, device="cpu").to(hessian.device, non_blocking=True)
    matrices = hessian[columns][:, columns] + (shares[:, None] / step * unit[columns]).diag_embed()
    lower, failed = torch.linalg.cholesky_ex(matrices)
    lower /= lower.diagonal(dim1=1, dim2=2)[:, None].clone()
    left = torch.linalg.solve_triangular(lower, held_out[:, columns].T, upper=False, unitriangular=True)
    errors = torch.where(failed > 0, torch.inf, left.square().sum(dim=(1, 2)))
    return shares[(errors <= _NEAR * errors.min()).byte().argmax()[None]]
