"""The levels that a layer's codes stand for: a few numbers for each row or group."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quant.formats.curves import curve
from quant.formats.levels import Levels
from quant.packing import decode_scale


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


@dataclass(frozen=True)
class Grid:
    """2^bits increasing levels for each row or group, exactly as they are stored.

    A code q stands for scale · (q − zero) without a function, and with one for
    scale · (offset + f⁻¹(lo + (hi − lo) · q / (2^bits − 1))).
    """

    bits: int
    scale: Tensor
    """[rows, groups] int16, from `encode_scale`."""
    zero: Tensor | None = None
    """[rows, groups] uint8. None is 2^(bits − 1), or a function."""
    function: str | None = None
    form: Tensor | None = None
    """[rows, groups, 3]: offset, lo and hi in float16, viewed as int16 so that `model.to(dtype)` spares them."""

    def values(self, codes: Tensor) -> Tensor:
        """The float32 values of codes [rows, groups, n], or of codes [n] in every group."""
        scale = decode_scale(self.scale)[..., None]
        if self.function is None or self.form is None:
            return (codes.float() - self._zero()) * scale
        offset, lo, hi = self.form.view(torch.float16).float().split(1, dim=-1)
        position = lo + (hi - lo) * (codes.float() / (2**self.bits - 1))
        return scale * (offset + curve(self.function).inverse(position))

    def levels(self) -> Tensor:
        """[rows, groups, 2^bits]."""
        return self.values(torch.arange(2**self.bits, device=self.scale.device))

    def for_rounding(self) -> Levels:
        """The same levels as a codebook, with a scale and an offset for each group."""
        scale = decode_scale(self.scale)
        if self.function is not None:
            return Levels(self.levels(), torch.ones_like(scale), torch.zeros_like(scale))
        zero = 2 ** (self.bits - 1) if self.zero is None else self.zero
        return Levels(torch.arange(2.0**self.bits, device=scale.device), scale, -scale * zero)

    def nearest(self, weight: Tensor) -> Tensor:
        """The uint8 code of the level nearest to each of [rows, groups, n]."""
        scale, top = decode_scale(self.scale)[..., None], 2**self.bits - 1
        if self.function is None or self.form is None:
            codes = (weight / scale).nan_to_num_(0).round_().add_(self._zero())
            return codes.clamp_(0, top).to(torch.uint8)
        # f gives the two levels on either side of a weight, many times sooner than a search would.
        levels = self.levels()
        offset, lo, hi = self.form.view(torch.float16).float().split(1, dim=-1)
        inside = weight.clamp(levels[..., :1], levels[..., -1:]).div_(scale).sub_(offset)
        place = curve(self.function).forward(inside).sub_(lo).mul_(top / (hi - lo))
        below = place.nan_to_num_(0).clamp_(0, top - 1).long()
        edges = (levels[..., 1:] + levels[..., :-1]) / 2
        return below.to(torch.uint8).add_(weight > edges.gather(-1, below))

    def _zero(self) -> Tensor | int:
        return 2 ** (self.bits - 1) if self.zero is None else self.zero[..., None].float()

    def __getitem__(self, index: slice | Tensor | tuple[slice, slice]) -> "Grid":
        """Some of the rows, or some rows and groups."""
        zero, form = (None if part is None else part[index] for part in (self.zero, self.form))
        return Grid(self.bits, self.scale[index], zero, self.function, form)

    def to(self, device: torch.device | str) -> "Grid":
        """The same grid on another device."""
        zero, form = (None if part is None else part.to(device) for part in (self.zero, self.form))
        return Grid(self.bits, self.scale.to(device), zero, self.function, form)
