"""What the formats of `woq` and `comb` share: bit-packed codes with 16-bit scales, and compiled kernels for them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quant.config import Kernel
from quant.formats import kernels
from quant.formats.base import CodedWeight, Format, Parameters
from quant.packing import decode_scale, encode_scale, pack, unpack
from quant.stored import narrowed


@dataclass(frozen=True)
class PackedFormat(Format):
    """Its parameters are a positive `scale`, and a whole `zero` or a curve's `form` where it has one."""

    function: str | None = None
    fixed = ("zero", "form")

    def rounded(self, parameters: Parameters) -> Parameters:
        return self._widened(self._narrowed(parameters))

    def encode(self, codes: Tensor, parameters: Parameters) -> dict[str, Tensor]:
        return {"codes": pack(codes, self.bits), **self._narrowed(parameters)}

    def decode(self, tensors: dict[str, Tensor], columns: int) -> tuple[Tensor, Parameters]:
        return unpack(tensors["codes"], self.bits, columns), self._widened(tensors)

    def stored(self, columns: int, tensors: dict[str, Tensor], **options: Any) -> "PackedWeight":
        return PackedWeight(self, columns, tensors, **options)

    def _narrowed(self, parameters: Parameters) -> dict[str, Tensor]:
        """A form is float16 seen as int16, so that `model.to(dtype)` leaves it alone."""
        tensors = {"scale": encode_scale(parameters["scale"])}
        if "zero" in parameters:
            tensors["zero"] = parameters["zero"].round().clamp(0, 2**self.bits - 1).to(torch.uint8)
        if "form" in parameters:
            tensors["form"] = parameters["form"].half().view(torch.int16)
        return tensors

    def _widened(self, tensors: dict[str, Tensor]) -> Parameters:
        parameters = {"scale": decode_scale(tensors["scale"])}
        if "zero" in tensors:
            parameters["zero"] = tensors["zero"].float()
        if "form" in tensors:
            parameters["form"] = tensors["form"].view(torch.float16).float()
        return parameters


class PackedWeight(CodedWeight):
    """Its levels are worked out inside each product, since at 8 bits they would take more room than the codes."""

    codes: Tensor
    scale: Tensor
    zero: Tensor | None
    form: Tensor | None

    def __init__(
        self, format: PackedFormat, columns: int, tensors: dict[str, Any], kernel: Kernel = "auto"
    ) -> None:
        absent: dict[str, Any] = {"codes": tensors["codes"], "scale": None, "zero": None, "form": None}
        super().__init__(format, columns, absent | tensors)
        self.function, self.kernel_choice = format.function, kernel

    def restore(self) -> Tensor:
        return self.restore_as(torch.float32)

    def restore_as(self, dtype: torch.dtype) -> Tensor:
        """The matrix in this type, saturating: by the plain path on the CPU, and in one launch on a GPU."""
        return narrowed(self.restore_plain(), dtype) if self.codes.is_cpu else kernels.restore(self, dtype)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return kernels.linear(self, x, bias)
