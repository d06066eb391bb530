"""Rounds weights to any levels by GPTQ, which spreads each column's error over the columns still to come."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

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


def damped_diagonal(hessian: Tensor, damping: float = DAMPING) -> Tensor:
    """Returns the damped diagonal that makes a Hessian positive definite. A layer that saw no input gets ones."""
    mean = hessian.diagonal().mean()
    return hessian.diagonal() + torch.where(mean > 0, damping * mean, 1.0)


def check_finite(hessian: Tensor) -> None:
    """No entry of a Hessian is larger than the largest on its diagonal."""
    if not hessian.diagonal().isfinite().all():
        raise FloatingPointError("a layer's inputs on the calibration data are not finite")


def output_error(difference: Tensor, hessian: Tensor) -> Tensor:
    """Returns the mean squared change in each output that a change in the weights causes."""
    return torch.linalg.vecdot(difference @ hessian, difference)


def _by_position(squares: Tensor) -> Tensor:
    return torch.stack([squares[:FIRST_ROWS].sum(dim=0), squares[FIRST_ROWS:].sum(dim=0)])


def _as_later(values: Tensor) -> Tensor:
    return torch.stack([torch.zeros_like(values), values])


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
    """The entries in ascending order, as [codes] or [groups, rows, codes]."""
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
    def with_diagonal(cls, hessian: Tensor, diagonal: Tensor) -> Self:
        """The factor of a Hessian whose diagonal is replaced by a larger one."""
        order = hessian.diagonal().argsort(descending=True, stable=True)
        backwards = order.flip(0)
        matrix = hessian.index_select(0, backwards).gather(1, backwards.expand_as(hessian))
        matrix.diagonal().copy_(diagonal[backwards])
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if failed:  # float32 is not always enough for a wide layer with a few huge inputs
            check_finite(hessian)
            lower = torch.linalg.cholesky(matrix.double()).float()
        del matrix
        carry = lower.T.flip(0, 1)
        del lower
        pivots = carry.diagonal().clone()
        return cls(order, carry.div_(pivots[:, None]).contiguous(), pivots.square()[order.argsort()])

    def checked_on(self, held_out: Tensor) -> Self:
        """Adds held-out inputs, and `cost` on them: the part of each column that the later ones fail to predict."""
        left = torch.linalg.solve_triangular(
            self.carry, held_out[:, self.order], upper=False, left=False, unitriangular=True
        )
        costs = _by_position(left.square_())[:, self.order.argsort()]
        return replace(self, held_out=held_out, held_out_costs=costs)

    @property
    def expected_costs(self) -> Tensor:
        """`cost` on new text as far as that is known, as the shares [2, columns] of first tokens and later ones."""
        return _as_later(self.cost) if self.held_out_costs is None else self.held_out_costs

    def expected_errors(self, difference: Tensor, hessian: Tensor) -> Tensor:
        """`output_error` of [rows, columns] in the same way, as [2, rows]."""
        if self.held_out is None:
            return _as_later(output_error(difference, hessian))
        return _by_position((self.held_out @ difference.T).square_())

    def solve(self, matrix: Tensor) -> Tensor:
        """Returns matrix · H⁻¹, where H is the damped Hessian."""
        options = {"left": False, "unitriangular": True}
        half = torch.linalg.solve_triangular(self.carry, matrix[:, self.order], upper=False, **options)
        whole = torch.linalg.solve_triangular(
            self.carry.T, half / self.cost[self.order], upper=True, **options
        )
        return whole[:, self.order.argsort()]

    def round(
        self, weight: Tensor, levels: Levels, group_size: int, column_scale: Tensor | None = None
    ) -> Tensor:
        """Returns the uint8 codes of `weight`. The levels are multiplied by `column_scale` [rows or 1, columns]."""
        shared = levels.codebook.ndim == 1
        codebook, names = levels.codebook.sort() if shared else (levels.codebook.transpose(0, 1), None)
        original = weight.T[self.order].contiguous()
        columns = Columns(
            original,
            torch.empty_like(original),
            torch.empty_like(original, dtype=torch.uint8),
            self.carry.contiguous(),
            self.order // group_size,
            codebook.contiguous(),
            levels.scale.T.contiguous(),
            levels.offset.T.contiguous(),
            None if column_scale is None else column_scale.T[self.order].contiguous(),
        )
        round_block = _block_rounder(columns)
        for start in range(0, len(original), BLOCK):
            block = slice(start, start + BLOCK)
            round_block(
                start, torch.addmm(original[block], self.carry[block, :start], columns.errors[:start])
            )
        codes = columns.codes[self.order.argsort()].T.contiguous()
        return codes if names is None else names.to(torch.uint8)[codes.int()]


def _block_rounder(columns: Columns) -> Callable[[int, Tensor], None]:
    if columns.weight.is_cpu or kernels.triton_obstacle(columns.weight.device):
        return _plain_rounder(columns)
    from quant.formats.kernels.gpu.rounding import round_block

    return partial(round_block, columns)


def _plain_rounder(columns: Columns) -> Callable[[int, Tensor], None]:
    """Returns a function that rounds a block with torch's operations. The Triton kernel is checked against it."""
    weight, errors, codes, carry, _, codebook, scale, offset, column_scale = columns
    groups = columns.groups.tolist()
    # In float64 a weight just past the midpoint of two levels is never taken for a tie.
    edges = ((codebook[..., 1:] + codebook[..., :-1]) / 2).double()
    wide_scale, wide_offset = scale.double(), offset.double()

    def round_block(start: int, targets: Tensor) -> None:
        for column, target in enumerate(targets, start):
            group = groups[column]
            target = torch.addmv(target, errors[start:column].T, carry[column, start:column])
            if column_scale is not None:
                target /= column_scale[column]
            place = torch.sub(target, wide_offset[group]).div_(wide_scale[group])
            if codebook.ndim == 1:
                code = torch.bucketize(place, edges)
                entry = codebook[code]
            else:
                code = torch.searchsorted(edges[group], place[:, None])[:, 0]
                entry = codebook[group].gather(1, code[:, None])[:, 0]
            value = torch.addcmul(offset[group], scale[group], entry)
            if column_scale is not None:
                value *= column_scale[column]
            torch.sub(weight[column], value, out=errors[column])
            codes[column] = code

    return round_block
