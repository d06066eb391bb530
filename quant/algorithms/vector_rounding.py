"""Rounds weights to a grid of vectors with GPTQ's error feedback, and fits each scale once the feedback is in.

A vector's columns must be rounded together, so whole groups go in order of falling activation, a block of them at
a time. Feedback within a block would gain about 1%, for a second search and a step for each vector.
"""

import math

import torch
from torch import Tensor

from quant.algorithms.fitting.grid import best_choices, spanning
from quant.algorithms.gptq import BLOCK, HessianFactor, diagonal_of
from quant.formats.base import Parameters, codebook_on, looked_up
from quant.formats.vectors import IMPORTANCE, VectorFormat

_SHRUNK = (
    0.2  # the share of the shrinkage that a column's importance gets. It is far surer than its correlations
)


def round_vectors(
    format: VectorFormat,
    weight: Tensor,
    hessian: Tensor,
    factor: HessianFactor,
    column_scale: Tensor | None = None,
) -> tuple[Parameters, Tensor]:
    """The parameters and the uint8 codes of [rows, columns], under the Hessian as its `factor` has shrunk it.

    Several experts have a further axis in front of each argument, and their parameters lie one under the other.
    """
    shape, columns = weight.shape, weight.shape[-1]
    size = format.group_size or columns
    diagonal = _shrunk_diagonal(hessian, factor)
    importance = diagonal_of(hessian).lerp(diagonal, _SHRUNK)
    if column_scale is not None:
        scale = column_scale.view(diagonal.shape)
        weight, hessian = weight / scale[..., None, :], hessian * scale[..., None] * scale[..., None, :]
        diagonal, importance = diagonal * scale.square(), importance * scale.square()
    turns = diagonal.unflatten(-1, (-1, size)).sum(dim=-1).argsort(descending=True, stable=True)
    order = (turns[..., None] * size + torch.arange(size, device=turns.device)).flatten(-2)
    carry = HessianFactor.with_diagonal(hessian, diagonal, order).carry

    weight = weight.reshape(-1, *shape[-2:])
    feedback = _Feedback(format, carry.view(-1, columns, columns), turns.view(len(weight), -1))
    importance = (importance / importance.mean(dim=-1, keepdim=True)).view(len(weight), 1, -1, size)
    step = max(1, (1 << (24 if weight.is_cpu else 28)) // weight[:, 0].numel())
    fitted, codes = zip(
        *(feedback.round(part, importance) for part in weight.split(step, dim=1)), strict=True
    )
    parameters = {name: torch.cat([each[name] for each in fitted], dim=1) for name in fitted[0]}
    parameters[IMPORTANCE] = importance.expand(-1, shape[-2], -1, -1)
    return {name: part.flatten(0, 1) for name, part in parameters.items()}, torch.cat(codes, dim=1).view(
        shape
    )


def _shrunk_diagonal(hessian: Tensor, factor: HessianFactor) -> Tensor:
    """The diagonal that the factor was made with. Only the part of its `carry` below the diagonal is its own."""
    pivots = factor.cost.gather(-1, factor.order)[..., None, :]
    carried = (pivots @ factor.carry.tril(-1).square_())[..., 0, :].gather(-1, factor.order.argsort())
    # Where a few inputs are huge, the sum's rounding error can exceed the shrinkage.
    return (factor.cost + carried).maximum(diagonal_of(hessian) * (1 + 1e-4))


class _Feedback:
    """With H = R·Rᵀ, a block b is rounded towards W_b + E·R_eb·R_bb⁻¹, where E holds the earlier columns' errors.

    All tensors have the experts in front. `turns` is the order of the groups, and `carry` is the factor's for it.
    """

    def __init__(self, format: VectorFormat, carry: Tensor, turns: Tensor) -> None:
        (experts, groups), columns = turns.shape, carry.shape[-1]
        self.format, self.carry, self.turns, self.size = format, carry, turns, columns // groups
        self.width = self.size * math.gcd(groups, max(1, BLOCK // self.size))
        steps = columns // self.width
        within = carry.view(experts, steps, self.width, steps, -1).diagonal(dim1=1, dim2=3).movedim(-1, 1)
        identity = torch.eye(self.width, device=turns.device)
        self.inverses = torch.linalg.solve_triangular(within, identity, upper=False, unitriangular=True).mT

    def round(self, weight: Tensor, importance: Tensor) -> tuple[Parameters, Tensor]:
        """The parameters and codes of some rows."""
        format, rows, count = self.format, weight.shape[:2], self.width // self.size
        groups, turns = weight.unflatten(-1, (-1, self.size)), self.turns[:, None, :, None]
        parameters = spanning(format, groups, importance)
        choices = format.scale_choices(parameters).unflatten(0, rows).take_along_dim(turns, dim=2)
        # Once a block is rounded, its errors take the place of its weights.
        errors, found = groups.take_along_dim(turns, dim=2).flatten(2), []
        weights = importance.take_along_dim(turns, dim=2).split(count, dim=2)
        for step, own in enumerate(choices.split(count, dim=2)):
            start = step * self.width
            block = slice(start, start + self.width)
            carried = errors[..., :start] @ self.carry[:, block, :start].mT
            target = torch.baddbmm(errors[..., block], carried, self.inverses[:, step])
            codes, chosen = best_choices(format, target.view(*rows, count, -1), weights[step], own)
            values = looked_up(codebook_on(format, codes.device), codes) * own.gather(-1, chosen[..., None])
            errors[..., block].sub_(values.flatten(2))
            found.append((codes, chosen[..., None]))
        back = turns.argsort(dim=2)
        codes, chosen = (
            torch.cat(parts, dim=2).take_along_dim(back, dim=2) for parts in zip(*found, strict=True)
        )
        parameters = format.with_choices(parameters, chosen.flatten(0, 1)[..., 0])
        return {name: part.unflatten(0, rows) for name, part in parameters.items()}, codes.flatten(2)
