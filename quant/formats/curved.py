"""Levels along a curve: code q stands for scale · (offset + f⁻¹(lo + (hi − lo) · q / (2^bits − 1)))."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quant.formats.base import Parameters
from quant.formats.curves import curve
from quant.formats.levels import Levels
from quant.formats.packed import PackedFormat


@dataclass(frozen=True)
class CurvedFormat(PackedFormat):
    """A group's `form` is its offset, lo and hi, so each group has a codebook of its own."""

    function: str = "identity"

    def covering(self, low: Tensor, high: Tensor) -> Parameters:
        """Maps each range onto the curve from −1 to 1, or onto the nearest reach that the curve allows."""
        shape = curve(self.function)
        reach = min(max(1.0, shape.min_reach), shape.max_reach)
        scale, end = (
            (high - low) / (2 * reach),
            shape.forward(torch.full_like(low, reach)).clamp(max=shape.top),
        )
        form = torch.stack([((high + low) / 2 / scale).nan_to_num(0, 0, 0), -end, end], dim=-1)
        return self.rounded({"scale": scale, "form": form})

    def table(self, parameters: Parameters) -> Tensor:
        """Returns the values of all the codes in ascending order, as [rows, groups, 2^bits]."""
        return self._computed(torch.arange(2**self.bits, device=parameters["scale"].device), parameters)

    def levels(self, parameters: Parameters) -> Levels:
        scale = parameters["scale"]
        return Levels(self.table(parameters), torch.ones_like(scale), torch.zeros_like(scale))

    def nearest(self, groups: Tensor, parameters: Parameters) -> Tensor:
        """Finds the nearest codes. Applying f gives the two levels around a weight many times faster than a search."""
        table, top = self.table(parameters), 2**self.bits - 1
        offset, lo, hi = parameters["form"].split(1, dim=-1)
        inside = (
            groups.clamp(table[..., :1], table[..., -1:]).div_(parameters["scale"][..., None]).sub_(offset)
        )
        place = curve(self.function).forward(inside).sub_(lo).mul_(top / (hi - lo))
        below = place.nan_to_num_(0).clamp_(0, top - 1).long()
        edges = (table[..., 1:] + table[..., :-1]) / 2
        return below.to(torch.uint8).add_(groups > edges.gather(-1, below))

    def values(self, codes: Tensor, parameters: Parameters) -> Tensor:
        if 2**self.bits < codes.shape[-1]:
            return self.table(parameters).gather(-1, codes.long())
        return self._computed(codes, parameters)

    def _computed(self, codes: Tensor, parameters: Parameters) -> Tensor:
        offset, lo, hi = parameters["form"].split(1, dim=-1)
        position = lo + (hi - lo) * (codes.float() / (2**self.bits - 1))
        return parameters["scale"][..., None] * (offset + curve(self.function).inverse(position))
