"""Formats whose codes are not free: each run of a few weights must be a point of a grid."""

import functools
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from quant.formats.base import Format, Parameters

SIGN_RUN = 8
"""The weights whose signs are stored together."""
IMPORTANCE = "importance"
"""A parameter [rows, groups, size] that a fit adds, and that is not stored. Which point is nearest depends on it."""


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
        importance = parameters[IMPORTANCE] if IMPORTANCE in parameters else torch.ones_like(groups[:1])
        if importance.stride(0) == 0:  # all rows share it
            importance = importance[:1]
        scales = self.levels(parameters).scale[None, ..., None]
        return nearest_points(self, groups[None], importance[None], scales)[0][0]


def nearest_points(
    format: VectorFormat, groups: Tensor, importance: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Finds which of its `scales` [matrices, rows, groups, tries] leaves each group the least error.

    Returns the uint8 codes of `groups` [matrices, rows, groups, size] under those scales, and the places of the
    scales. `importance` is [matrices, rows or 1, groups, size].
    """
    points = _grid_on(format, groups.device)[0]
    scores = groups[:, 0].numel() // points.shape[-1] * points[..., 0].numel()
    step = max(1, (1 << (17 if groups.is_cpu else 28)) // scores)
    norms = None if importance.shape[1] > 1 else _norms(format, importance)
    negative = _negative(format, groups, importance)
    pulls = groups * importance if negative is None else torch.where(negative, -groups, groups) * importance
    found = [
        _search(
            format,
            pulls[:, rows],
            _norms(format, importance[:, rows]) if norms is None else norms,
            scales[:, rows],
        )
        for rows in (slice(start, start + step) for start in range(0, groups.shape[1], step))
    ]
    places, tries = (torch.cat(parts, dim=1) for parts in zip(*found, strict=True))
    codes = points.flatten(0, 1).index_select(0, places.flatten()).view(groups.shape)
    return codes if negative is None else codes.add_(negative, alpha=len(format.codebook()) // 2), tries


def _negative(format: VectorFormat, groups: Tensor, importance: Tensor) -> Tensor | None:
    """Which weights are stored as negative. Where their number must be even, the cheapest one gives way."""
    if format.signs != "even":
        return None if format.signs == "none" else groups < 0
    negative = (groups < 0).unflatten(-1, (-1, SIGN_RUN))
    cheapest = (groups.abs() * importance).unflatten(-1, (-1, SIGN_RUN)).argmin(dim=-1, keepdim=True)
    odd = negative.sum(dim=-1, keepdim=True) % 2 == 1
    return (negative ^ torch.zeros_like(negative).scatter_(-1, cheapest, odd)).flatten(-2)


def _norms(format: VectorFormat, importance: Tensor) -> Tensor:
    squares = _grid_on(format, importance.device)[2]
    return importance.unflatten(-1, (-1, len(squares))) @ squares


def _search(format: VectorFormat, pulls: Tensor, norms: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Under the scale s, a point p adds s · (s · ‖p‖² − 2 · x · p) to the error, so one product serves all scales."""
    points, doubled, _ = _grid_on(format, pulls.device)
    variants, count, length = points.shape
    cross = (pulls.reshape(-1, length) @ doubled).view(*pulls.shape[:-1], -1, variants, count)
    norms, scores = norms.unflatten(-1, (variants, count)), torch.empty_like(cross)
    best = torch.zeros_like(scales[..., :1], dtype=torch.int64)
    if scales.shape[-1] * variants > 1:
        least = [
            torch.addcmul(cross, norms, scale, out=scores).amin(dim=-1)
            for scale in scales[..., None, None, None].unbind(3)
        ]
        errors = torch.stack(least, dim=-2).sum(dim=-3) * scales[..., None]
        best = errors.flatten(-2).argmin(dim=-1, keepdim=True)
    tries = best // variants
    torch.addcmul(cross, norms, scales.gather(-1, tries)[..., None, None], out=scores)
    # numpy's vectorized argmin is many times faster than torch's on the CPU.
    places = torch.from_numpy(scores.numpy().argmin(axis=-1)) if scores.is_cpu else scores.argmin(dim=-1)
    if variants > 1:
        variant = (best % variants)[..., None].expand(*places.shape[:-1], 1)
        places = places.gather(-1, variant) + variant * count
    return places, tries[..., 0]


@functools.cache
def _grid_on(format: VectorFormat, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The grid's codes, and as [length, all points] its values times −2 and their squares. It is uploaded once."""
    with torch.inference_mode(False):
        grid = format.grid()
        values = torch.tensor(format.codebook(), dtype=torch.float32, device="cpu")[grid.long()]
        values = values.flatten(0, 1).T.contiguous()
        return grid.to(device, torch.uint8), (-2 * values).to(device), values.square().to(device)
