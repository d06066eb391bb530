"""Rounding that spreads each column's error over the columns still to come (GPTQ), onto any levels."""

import torch
from torch import Tensor

DAMPING = 0.01
_BLOCK = 64


def damped(hessian: Tensor) -> Tensor:
    """A positive definite copy. A layer that saw no input, such as an idle expert, gets the identity."""
    mean = hessian.diagonal().mean()
    if not hessian.isfinite().all():
        raise FloatingPointError("a layer's inputs on the calibration data are not finite")
    result = hessian.clone()
    result.diagonal().add_(DAMPING * mean if mean > 0 else 1.0)
    return result


def output_error(difference: Tensor, hessian: Tensor) -> Tensor:
    """For each row of a change in the weights, the mean squared change in that output."""
    return torch.linalg.vecdot(difference @ hessian, difference)


class Feedback:
    """A Hessian, factored for rounding in order of falling activation.

    With H = R·Rᵀ and R upper triangular, the output error is ‖Δ·R‖², and column j of Δ·R involves only the
    columns up to j. Rounding each column so as to cancel that term is GPTQ, without inverting H.
    """

    def __init__(self, hessian: Tensor) -> None:
        self.order = hessian.diagonal().argsort(descending=True, stable=True)
        backwards = self.order.flip(0)
        matrix = damped(hessian)[backwards][:, backwards]
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if failed:  # float32 is not always enough for a wide layer with a few huge inputs
            lower = torch.linalg.cholesky(matrix.double()).float()
        upper = lower.flip(0, 1)
        self.carry = (upper / upper.diagonal()).T.contiguous()
        """carry[j, i]: how much of column i's error is added to column j, for i < j."""
        self.cost = upper.diagonal().square()[self.order.argsort()]
        """What a unit of squared error costs in each column, once later columns have made up for it."""

    def round(
        self, weight: Tensor, levels: Tensor, group_size: int, column_scale: Tensor | None = None
    ) -> Tensor:
        """uint8 codes for `weight`, on `levels` [rows, groups, count] times `column_scale` [rows or 1, columns]."""
        original = weight.T[self.order].contiguous()
        scales = None if column_scale is None else column_scale.T[self.order]
        tables = levels.transpose(0, 1).contiguous()
        edges = (tables[..., 1:] + tables[..., :-1]) / 2
        groups = (self.order // group_size).tolist()
        errors = torch.empty_like(original)
        codes = torch.empty_like(original, dtype=torch.uint8)
        for start in range(0, len(groups), _BLOCK):
            block = slice(start, start + _BLOCK)
            targets = torch.addmm(original[block], self.carry[block, :start], errors[:start])
            for column, target in enumerate(targets, start):
                target = torch.addmv(target, errors[start:column].T, self.carry[column, start:column])
                if scales is not None:
                    target /= scales[column]
                code = torch.searchsorted(edges[groups[column]], target[:, None])
                value = tables[groups[column]].gather(1, code)[:, 0]
                torch.sub(
                    original[column], value if scales is None else value * scales[column], out=errors[column]
                )
                codes[column] = code[:, 0]
        return codes[self.order.argsort()].T.contiguous()
