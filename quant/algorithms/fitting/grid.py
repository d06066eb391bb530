"""Fits a format whose codes stand for vectors, by trying the scales near the one that a group's size suggests."""

import functools

import torch
from torch import Tensor

from quant.formats.base import Parameters
from quant.formats.vectors import IMPORTANCE, VectorFormat, nearest_points

_TRIED = 0.5  # the share of a group's choices
_HEADROOM = 1.3  # the largest choice, over the largest scale that is expected among the groups that share it
_GAIN = 1.07  # the best scale is typically so much larger, since some points lie far out


def fit_grid(format: VectorFormat, groups: Tensor, importance: Tensor) -> Parameters:
    """Fits [rows, groups, size] for the least squared error, weighted by `importance` [rows or 1, groups, size]."""
    parameters = spanning(format, groups, importance)
    _, chosen = best_choices(format, groups, importance, format.scale_choices(parameters))
    return format.with_choices(parameters, chosen) | {IMPORTANCE: importance.expand_as(groups)}


def spanning(format: VectorFormat, groups: Tensor, importance: Tensor) -> Parameters:
    """Parameters whose choices span the scales that [..., groups, size] will want. All rows lie along one axis."""
    scale = (_expected_scale(format, groups, importance) * _HEADROOM).flatten(0, -2)
    return format.parameters(scale, torch.zeros_like(scale))


def best_choices(
    format: VectorFormat, groups: Tensor, importance: Tensor, choices: Tensor
) -> tuple[Tensor, Tensor]:
    """The codes of [..., groups, size], and the place of each group's scale among its `choices`."""
    count = choices.shape[-1]
    tried = max(1, round(count * _TRIED))
    below = (choices < _expected_scale(format, groups, importance)[..., None]).sum(dim=-1)
    first = (below - tried // 2).clamp_(0, count - tried)
    scales = choices.gather(-1, first[..., None] + torch.arange(tried, device=groups.device))
    codes, best = nearest_points(format, groups, importance, scales)
    return codes, first + best


def _expected_scale(format: VectorFormat, groups: Tensor, importance: Tensor) -> Tensor:
    """The scale that makes the grid as large as the weights. The important ones count more, but not alone."""
    weights = importance.sqrt()
    squares = (groups.square() * weights).sum(dim=-1) / weights.sum(dim=-1)
    return squares.sqrt_() * (_GAIN / _spread(format))


@functools.cache
def _spread(format: VectorFormat) -> float:
    """The root mean square of the grid's values."""
    return float(
        torch.tensor(format.codebook(), device="cpu")[format.grid().long()].float().square().mean() ** 0.5
    )
