"""MLX's affine groups: code q stands for scale · q + bias, with both in the model's own floating-point type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quant.formats.base import CodedWeight, Format, Parameters
from quant.packing import pack, unpack
from quant.stored import SIMULATED, narrowed


@dataclass(frozen=True)
class MlxFormat(Format):
    """It holds the file's own bytes: MLX's 32-bit words are a row's little-endian stream of codes."""

    group_size: int = 64
    has_offset: bool = True
    dtype: str = "bfloat16"

    @property
    def name(self) -> str:
        return f"{self.bits}bit_g{self.group_size}"

    @property
    def float_type(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def codebook(self) -> Sequence[float]:
        return range(2**self.bits)

    def constrained(self, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """bfloat16 is so coarse that a fit must judge its tries as they will be stored."""
        return self._held(scale), self._held(offset)

    def rounded(self, parameters: Parameters) -> Parameters:
        return {name: self._held(value) for name, value in parameters.items()}

    def encode(self, codes: Tensor, parameters: Parameters) -> dict[str, Tensor]:
        """Scales and biases are seen as bytes, so that `model.to(dtype)` leaves them alone."""
        parts = {name: narrowed(value, self.float_type).contiguous() for name, value in parameters.items()}
        return {"codes": pack(codes, self.bits), **{name: p.view(torch.uint8) for name, p in parts.items()}}

    def decode(self, tensors: dict[str, Tensor], columns: int) -> tuple[Tensor, Parameters]:
        parameters = {name: tensors[name].view(self.float_type).float() for name in ("scale", "offset")}
        return unpack(tensors["codes"], self.bits, columns), parameters

    def stored(self, columns: int, tensors: dict[str, Tensor], **options: Any) -> CodedWeight:
        weight = CodedWeight(self, columns, tensors)
        weight.kernel = SIMULATED
        return weight

    def row_parts(self, columns: int) -> dict[str, tuple[str, torch.dtype, int]]:
        """For each of a layer's tensors in the file: the stored tensor that it is, its type and its width."""
        groups = columns // self.group_size
        return {
            "weight": ("codes", torch.uint32, columns * self.bits // 32),
            "scales": ("scale", self.float_type, groups),
            "biases": ("offset", self.float_type, groups),
        }

    def row_bytes(self, columns: int) -> int:
        return sum(dtype.itemsize * width for _, dtype, width in self.row_parts(columns).values())

    def _held(self, value: Tensor) -> Tensor:
        return narrowed(value, self.float_type).float()
