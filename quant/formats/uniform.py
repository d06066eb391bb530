"""Evenly spaced levels: code q stands for scale · (q − zero)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quant.formats.base import Parameters, codebook_on
from quant.formats.levels import Levels
from quant.formats.packed import PackedFormat
from quant.stored import narrowed


@dataclass(frozen=True)
class UniformFormat(PackedFormat):
    """With `has_offset`, each group has its own whole zero point. Without, zero is the middle code."""

    scale_dtype: str | None = None
    """A 16-bit type that must hold the scales exactly, as it does in a server."""

    def codebook(self) -> Sequence[float]:
        return range(2**self.bits)

    def parameters(self, scale: Tensor, offset: Tensor) -> Parameters:
        scale = self.rounded({"scale": scale})["scale"]
        zero = {"zero": (-offset / scale).nan_to_num(0)} if self.has_offset else {}
        return self.rounded({"scale": scale, **zero})

    def covering(self, low: Tensor, high: Tensor) -> Parameters:
        """An asymmetric range is widened to hold 0."""
        top = 2**self.bits - 1
        if not self.has_offset:
            return self.parameters(torch.maximum(-low, high) / (top / 2), low)
        low, high = low.clamp(max=0), high.clamp(min=0)
        return self.parameters((high - low) / top, low)

    def levels(self, parameters: Parameters) -> Levels:
        scale = parameters["scale"]
        return Levels(
            codebook_on(self, scale.device), scale, -scale * parameters.get("zero", 2 ** (self.bits - 1))
        )

    def nearest(self, groups: Tensor, parameters: Parameters) -> Tensor:
        codes = (groups / parameters["scale"][..., None]).nan_to_num_(0).round_().add_(self._zero(parameters))
        return codes.clamp_(0, 2**self.bits - 1).to(torch.uint8)

    def values(self, codes: Tensor, parameters: Parameters) -> Tensor:
        return (codes.float() - self._zero(parameters)) * parameters["scale"][..., None]

    def _narrowed(self, parameters: Parameters) -> dict[str, Tensor]:
        if self.scale_dtype is not None:
            parameters = parameters | {
                "scale": narrowed(parameters["scale"], getattr(torch, self.scale_dtype)).float()
            }
        return super()._narrowed(parameters)

    def _zero(self, parameters: Parameters) -> Tensor | int:
        return parameters["zero"][..., None] if self.has_offset else 2 ** (self.bits - 1)
