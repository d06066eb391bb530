"""Describes the values that a layer's codes can take, in one form that serves rounding in any format."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def grouped(matrix: Tensor, group_size: int | None, fill: float | None = None) -> Tensor:
    """Cuts [rows, columns] into [rows, groups, size]. A short last group is padded.

    The padding is `fill`, or else the last column again, which leaves the group's range as it is.
    """
    rows, columns = matrix.shape
    size = min(group_size or columns, columns)
    if missing := -columns % size:
        last = matrix[:, -1:].expand(rows, missing)
        matrix = torch.cat([matrix, last if fill is None else torch.full_like(last, fill)], dim=1)
    return matrix.reshape(rows, -1, size)


class Levels(NamedTuple):
    """Code q of a group stands for scale · codebook[q] + offset."""

    codebook: Tensor
    """Either [codes] in any order, which all groups share, or [rows, groups, codes] in ascending order."""
    scale: Tensor
    """The scales [rows, groups], which may be negative or zero."""
    offset: Tensor
    """The offsets [rows, groups]."""

    @staticmethod
    def stacked(parts: Sequence["Levels"]) -> "Levels":
        """Joins the levels of several matrices of one format, as if the matrices were stacked by rows."""
        codebooks, scales, offsets = zip(*parts, strict=True)
        if len(parts) == 1:
            return parts[0]
        codebook = codebooks[0] if codebooks[0].ndim == 1 else torch.cat(codebooks)
        return Levels(codebook, torch.cat(scales), torch.cat(offsets))
