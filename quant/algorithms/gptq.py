"""Rounds weights to any levels by GPTQ, which spreads each column's error over the columns still to come.

Everything here takes one matrix, or several experts at once. Each tensor then has a further axis in front.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from quant.formats import kernels
from quant.formats.levels import Levels

DAMPING = 0.01
BLOCK = 64
FIRST_ROWS = 8
"""Of held-out inputs, so many rows stand for the windows' first tokens, and the others for all later ones.

Attention rests on the first token, so its inputs, and what an error in them costs, can differ a thousandfold.
"""


def diagonal_of(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


def rows_at(matrix: Tensor, places: Tensor) -> Tensor:
    """Some rows of a matrix, or other ones of each expert's."""
    if places.ndim == 1:
        return matrix[places]
    return matrix.gather(1, places[..., None].expand(-1, -1, matrix.shape[-1]))


def columns_at(matrix: Tensor, places: Tensor) -> Tensor:
    """The same for columns."""
    if places.ndim == 1:
        return matrix[:, places]
    return matrix.gather(2, places[:, None].expand(-1, matrix.shape[1], -1))


def damped_diagonal(hessian: Tensor, damping: float = DAMPING) -> Tensor:
    """Returns the damped diagonal that makes a Hessian positive definite. A layer that saw no input gets ones."""
    mean = diagonal_of(hessian).mean(dim=-1, keepdim=True)
    return diagonal_of(hessian) + torch.where(mean > 0, damping * mean, 1.0)


def check_finite(hessian: Tensor) -> None:
    """No entry of a Hessian is larger than the largest on its diagonal."""
    if not diagonal_of(hessian).isfinite().all():
        raise FloatingPointError("a layer's inputs on the calibration data are not finite")


def output_error(difference: Tensor, hessian: Tensor) -> Tensor:
    """Returns the mean squared change in each output that a change in the weights causes."""
    return torch.linalg.vecdot(difference @ hessian, difference)


def _by_position(squares: Tensor) -> Tensor:
    return torch.stack(
        [squares[..., :FIRST_ROWS, :].sum(dim=-2), squares[..., FIRST_ROWS:, :].sum(dim=-2)], dim=-2
    )


def _as_later(values: Tensor) -> Tensor:
    return torch.stack([torch.zeros_like(values), values], dim=-2)


class Columns(NamedTuple):
    """A matrix that is being rounded. Its columns lie along the first axis, in the order of rounding."""

    weight: Tensor
    """The weights [columns, rows]. `errors` and `codes` have the same shape, and the rounding fills them in."""
    errors: Tensor
    codes: Tensor
    carry: Tensor
    groups: Tensor
    """The index of each column's group."""
    codebook: Tensor
    """The entries in ascending order, as [groups, rows, codes], or as [codes] that even experts share."""
    scale: Tensor
    """The scales [groups, rows]. `offset` has the same shape."""
    offset: Tensor
    column_scale: Tensor | None
    """The column scales, as [columns, rows] or [columns, 1]."""


@dataclass(frozen=True)
class HessianFactor:
    """A Hessian, factored for rounding in order of falling activation.

    With H = R·Rᵀ and R upper triangular, the output error is ‖Δ·R‖², and column j of Δ·R involves only the
    columns up to j. Rounding each column so as to cancel that term is GPTQ, without inverting H.
    """

    order: Tensor
    carry: Tensor
    """carry[j, i] is how much of column i's error is added to column j. Only i < j is ever used."""
    cost: Tensor
    """What a unit of squared error costs in each column, once later columns have made up for it."""
    held_out: Tensor | None = None
    """Inputs S [rows, columns] that the Hessian was not summed over. SᵀS stands for the Hessian of new text."""
    held_out_costs: Tensor | None = None

    @classmethod
    def of(cls, hessian: Tensor, damping: float = DAMPING) -> Self:
        """Adds a share of its mean diagonal to a Hessian, and takes its Cholesky factor."""
        return cls.with_diagonal(hessian, damped_diagonal(hessian, damping))

    @classmethod
    def with_diagonal(cls, hessian: Tensor, diagonal: Tensor, order: Tensor | None = None) -> Self:
        """The factor of a Hessian whose diagonal is replaced by a larger one, for rounding in any `order`."""
        if order is None:
            order = diagonal_of(hessian).argsort(descending=True, stable=True)
        backwards = order.flip(-1)
        matrix = rows_at(hessian, backwards).gather(-1, backwards[..., None, :].expand_as(hessian))
        diagonal_of(matrix).copy_(diagonal.gather(-1, backwards))
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if failed.max():  # float32 is not always enough for a wide layer with a few huge inputs
            check_finite(hessian)
            lower[failed > 0] = torch.linalg.cholesky(matrix[failed > 0].double()).float()
        del matrix
        carry = lower.mT.flip(-2, -1)
        del lower
        pivots = diagonal_of(carry).clone()
        cost = pivots.square().gather(-1, order.argsort())
        return cls(order, carry.div_(pivots[..., None]).contiguous(), cost)

    @classmethod
    def stacked(cls, factors: Sequence["HessianFactor"]) -> Self:
        """Those of several experts as one."""
        found: list[Any] = [[getattr(each, field.name) for each in factors] for field in fields(cls)]
        parts: list[Any] = [None if part[0] is None else torch.stack(part) for part in found]
        return cls(*parts)

    def __getitem__(self, expert: int) -> Self:
        parts = (getattr(self, field.name) for field in fields(self))
        own: list[Any] = [None if part is None else part[expert] for part in parts]
        return type(self)(*own)

    def checked_on(self, held_out: Tensor) -> Self:
        """Adds held-out inputs, and `cost` on them: the part of each column that the later ones fail to predict."""
        left = torch.linalg.solve_triangular(
            self.carry, columns_at(held_out, self.order), upper=False, left=False, unitriangular=True
        )
        costs = columns_at(_by_position(left.square_()), self.order.argsort())
        return replace(self, held_out=held_out, held_out_costs=costs)

    @property
    def expected_costs(self) -> Tensor:
        """`cost` on new text as far as that is known, as the shares [2, columns] of first tokens and later ones."""
        return _as_later(self.cost) if self.held_out_costs is None else self.held_out_costs

    def expected_errors(self, difference: Tensor, hessian: Tensor) -> Tensor:
        """`output_error` of [rows, columns] in the same way, as [2, rows]."""
        if self.held_out is None:
            return _as_later(output_error(difference, hessian))
        return _by_position((self.held_out @ difference.mT).square_())

    def solve(self, matrix: Tensor) -> Tensor:
        """Returns matrix · H⁻¹, where H is the damped Hessian of one layer."""
        options = {"left": False, "unitriangular": True}
        half = torch.linalg.solve_triangular(self.carry, matrix[:, self.order], upper=False, **options)
        whole = torch.linalg.solve_triangular(
            self.carry.T, half / self.cost[self.order], upper=True, **options
        )
        return whole[:, self.order.argsort()]

    def round(
        self, weight: Tensor, levels: Levels, group_size: int, column_scale: Tensor | None = None
    ) -> Tensor:
        """Returns the uint8 codes of `weight`. The levels are multiplied by `column_scale` [rows or 1, columns].

        The `levels` of several experts lie one under the other.
        """

        def by_group(part: Tensor) -> Tensor:
            rows = weight.ndim - 2
            return part.unflatten(0, weight.shape[:-1]).transpose(rows, rows + 1).contiguous()

        shared = levels.codebook.ndim == 1
        codebook, names = levels.codebook.sort() if shared else (by_group(levels.codebook), None)
        original = rows_at(weight.mT, self.order).contiguous()
        columns = Columns(
            original,
            torch.empty_like(original),
            torch.empty_like(original, dtype=torch.uint8),
            self.carry.contiguous(),
            (self.order // group_size).contiguous(),
            codebook,
            by_group(levels.scale),
            by_group(levels.offset),
            None if column_scale is None else rows_at(column_scale.mT, self.order).contiguous(),
        )
        round_block, carried = _block_rounder(columns), torch.addmm if weight.ndim == 2 else torch.baddbmm
        for start in range(0, weight.shape[-1], BLOCK):
            block = slice(start, start + BLOCK)
            shares, errors = self.carry[..., block, :start], columns.errors[..., :start, :]
            round_block(start, carried(original[..., block, :], shares, errors))
        codes = columns.codes
        del columns, original, errors, round_block  # those of a head are gigabytes
        codes = rows_at(codes, self.order.argsort()).mT.contiguous()
        return codes if names is None else names.to(torch.uint8)[codes.int()]


def _block_rounder(columns: Columns) -> Callable[[int, Tensor], None]:
    return kernels.block_rounder(columns, _plain_rounder)


def _plain_rounder(columns: Columns) -> Callable[[int, Tensor], None]:
    """Returns a function that rounds a block with torch's operations. The Triton kernel is checked against it."""
    weight, errors, codes, carry, _, codebook, scale, offset, column_scale = columns
    groups: list[Any]
    if weight.ndim == 2:
        groups = columns.groups.tolist()
    else:
        experts = torch.arange(len(weight), device=weight.device)
        groups = [(experts, own) for own in columns.groups.T]
    # In float64 a weight just past the midpoint of two levels is never taken for a tie.
    edges = ((codebook[..., 1:] + codebook[..., :-1]) / 2).double()
    wide_scale, wide_offset = scale.double(), offset.double()

    def carried(target: Tensor, start: int, column: int) -> Tensor:
        if weight.ndim == 2:
            return torch.addmv(target, errors[start:column].T, carry[column, start:column])
        shares = carry[:, column : column + 1, start:column]
        return torch.baddbmm(target[:, None], shares, errors[:, start:column])[:, 0]

    def round_block(start: int, targets: Tensor) -> None:
        for column, target in enumerate(targets.unbind(-2), start):
            group, target = groups[column], carried(target, start, column)
            if column_scale is not None:
                target /= column_scale.select(-2, column)
            place = torch.sub(target, wide_offset[group]).div_(wide_scale[group])
            if codebook.ndim == 1:
                code = torch.bucketize(place, edges)
                entry = codebook[code]
            else:
                code = torch.searchsorted(edges[group], place[..., None])[..., 0]
                entry = codebook[group].gather(-1, code[..., None])[..., 0]
            value = torch.addcmul(offset[group], scale[group], entry)
            if column_scale is not None:
                value *= column_scale.select(-2, column)
            torch.sub(weight.select(-2, column), value, out=errors.select(-2, column))
            codes.select(-2, column).copy_(code)

    return round_block
