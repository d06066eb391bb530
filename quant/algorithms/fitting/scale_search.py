"""Fits scales that are so coarse that every plausible one can be tried for its weighted error."""

from collections.abc import Sequence
from itertools import repeat

import torch
from torch import Tensor
from torch.linalg import vecdot

from quant.formats.base import Format, Parameters
from quant.formats.floats import to_e2m1


def search_fp4_scales(
    format: Format, groups: Tensor, importance: Tensor, ratios: Sequence[float]
) -> Parameters:
    """Tries the scales that bring a group's largest weight near each of `ratios`, and keeps that of least error."""

    def search(rows: Tensor, importance: Tensor) -> Tensor:
        largest = rows.abs().amax(dim=-1)
        best, least = largest, torch.full_like(largest, torch.inf)
        for ratio in ratios:
            scale = format.rounded({"scale": largest / ratio})["scale"]
            difference = to_e2m1(rows / scale[..., None]).mul_(scale[..., None]).sub_(rows)
            error = vecdot(difference.square_(), importance)
            best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
        return best

    step = max(1, (1 << (18 if groups.is_cpu else 26)) // groups[0].numel())
    weights = importance.split(step) if len(importance) > 1 else repeat(importance)
    return format.rounded({"scale": torch.cat(list(map(search, groups.split(step), weights)))})
