"""Formats whose codes are not free: each run of a few weights must be a point of a grid."""

import functools
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from quant.formats.base import Format, Parameters, codebook_on

SIGN_RUN = 8
"""The weights whose signs are stored together."""
IMPORTANCE = "importance"
"""A parameter [rows, groups, size] that a fit adds, and that is not stored. Which point is nearest depends on it."""
# Every scale passes over these, so on a CPU they must stay in the cache.
_MOST_SCORES, _MOST_SCORES_ON_CPU = 1 << 28, 1 << 17


@dataclass(frozen=True, kw_only=True)
class VectorFormat(Format):
    """Each weight still has a code of the codebook, so values and tuning are as in any format. Scales are positive.

    A subclass supplies `grid`, `scale_choices` and `with_choices`, and stores a point's place instead of its codes.
    """

    signs: Literal["none", "free", "even"] = "none"
    """Unless `none`, the grid holds magnitudes, and the codebook's second half is its first one negated.

    With `even`, an even number of every eight weights is negative.
    """

    def grid(self) -> Tensor:
        """The codes of its points, as [variants, points, length]. A group takes all its points from one variant."""
        raise NotImplementedError

    def scale_choices(self, parameters: Parameters) -> Tensor:
        """The ascending scales [rows, groups, choices] that each group can take while the others keep theirs."""
        raise NotImplementedError

    def with_choices(self, parameters: Parameters, choices: Tensor) -> Parameters:
        """The parameters under which each group has the scale at this place [rows, groups] among its choices."""
        raise NotImplementedError

    def nearest(self, groups: Tensor, parameters: Parameters) -> Tensor:
        """The codes of the nearest points, by the importance that the parameters were fitted under, if any."""
        importance = parameters.get(IMPORTANCE, groups.new_ones(()))
        return nearest_points(self, groups, importance, self.levels(parameters).scale[..., None])[0]


def nearest_points(
    format: VectorFormat, groups: Tensor, importance: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Finds which of its `scales` [..., groups, tries] leaves each of `groups` [..., groups, size] the least error.

    Returns the uint8 codes under those scales, and the places of the scales. `importance` broadcasts to the groups.
    """
    points, values = _grid_on(format, groups.device)
    variants, count, _ = points.shape
    negative = _negative(format, groups, importance)
    pulls = (groups if negative is None else torch.where(negative, -groups, groups)) * (-2 * importance)
    places, best = _search(values, pulls, importance, scales)
    if variants > 1:
        places, best = places + best % variants * count, best // variants
    codes = points.flatten(0, 1).index_select(0, places.flatten()).view(groups.shape)
    return codes if negative is None else codes.add_(negative, alpha=len(format.codebook()) // 2), best[
        ..., 0
    ]


def _negative(format: VectorFormat, groups: Tensor, importance: Tensor) -> Tensor | None:
    """Which weights are stored as negative. Where their number must be even, the cheapest one gives way."""
    if format.signs != "even":
        return None if format.signs == "none" else groups < 0
    negative = (groups < 0).unflatten(-1, (-1, SIGN_RUN))
    cheapest = (groups.abs() * importance).unflatten(-1, (-1, SIGN_RUN)).argmin(dim=-1, keepdim=True)
    odd = negative.sum(dim=-1, keepdim=True) % 2 == 1
    return (negative ^ torch.zeros_like(negative).scatter_(-1, cheapest, odd)).flatten(-2)


def _search(values: Tensor, pulls: Tensor, importance: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Scores all of a grid's `values` [variants, points, length] by two products, which serve all the scales.

    Under the scale s, a point p adds s · (s · importance · p² + pulls · p) to the error. Returns each vector's point
    within its variant, and [..., 1] with the place of each group's scale times `variants`, plus its variant.
    """
    variants, count, length = values.shape
    table, size = values.flatten(0, 1).T, pulls.shape[-1]
    most = _MOST_SCORES_ON_CPU if pulls.is_cpu else _MOST_SCORES
    step = max(1, most // (size // length * variants * count))

    def search(pulls: Tensor, importance: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        shape = (len(pulls), -1, variants, count)
        cross = (pulls.reshape(-1, length) @ table).view(shape)
        norms = (importance.reshape(-1, length) @ table.square()).view(shape)
        scores, best = torch.empty_like(cross), torch.zeros_like(scales[:, :1], dtype=torch.int64)
        if scales.shape[1] * variants > 1:
            least = [
                torch.addcmul(cross, norms, scale, out=scores).amin(dim=-1)
                for scale in scales[..., None, None, None].unbind(1)
            ]
            errors = torch.stack(least, dim=2).sum(dim=1) * scales[..., None]
            best = errors.flatten(1).argmin(dim=1, keepdim=True)
        torch.addcmul(cross, norms, scales.gather(1, best // variants)[..., None, None], out=scores)
        return scores.argmin(dim=-1).take_along_dim(best[..., None] % variants, dim=2)[..., 0], best

    parts = (each.flatten(0, -2).split(step) for each in (pulls, importance.expand_as(pulls), scales))
    places, best = (torch.cat(found) for found in zip(*map(search, *parts), strict=True))
    return places.unflatten(0, pulls.shape[:-1]), best.unflatten(0, pulls.shape[:-1])


@functools.cache
def _grid_on(format: VectorFormat, device: torch.device) -> tuple[Tensor, Tensor]:
    """The grid's codes and their values, which are uploaded once."""
    with torch.inference_mode(False):
        points = format.grid()
        values = codebook_on(format, torch.device("cpu"))[points.long()]
        return points.to(device, torch.uint8), values.to(device)
