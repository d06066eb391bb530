"""The values that a layer's codes can take, as the rounding algorithms see any format."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Levels(NamedTuple):
    """Code q of a group stands for scale · codebook[q] + offset."""

    codebook: Tensor
    """[codes] for all groups, in any order; or [rows, groups, codes], ascending, where each has its own."""
    scale: Tensor
    """[rows, groups], of either sign, or zero."""
    offset: Tensor
    """[rows, groups]."""

    @staticmethod
    def stacked(parts: Sequence["Levels"]) -> "Levels":
        """The levels of several matrices of one format, one under the other."""
        codebooks, scales, offsets = zip(*parts, strict=True)
        if len(parts) == 1:
            return parts[0]
        codebook = codebooks[0] if codebooks[0].ndim == 1 else torch.cat(codebooks)
        return Levels(codebook, torch.cat(scales), torch.cat(offsets))
