"""Weights as small floating-point numbers: FP8 with a scale for each row, and NVFP4 and MXFP4 in short groups."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from quant.formats.base import CodedWeight, Format, Parameters, codebook_on, looked_up
from quant.packing import pack, unpack
from quant.stored import SIMULATED, narrowed

E4M3_MAX, E2M1_MAX = 448.0, 6.0
_E4M3_SMALLEST_NORMAL = 2.0**-6
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E4M3 = tuple(
    min(E4M3_MAX, (code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 10)) for code in range(128)
)
_EXPONENT = 0xFF << 23  # of a float32


def to_e4m3(numbers: Tensor) -> Tensor:
    """The nearest FP8 values to float32 numbers, which it may overwrite."""
    return numbers.copy_(numbers.clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn))


def to_e2m1(numbers: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The nearest FP4 values to float32 numbers. A tie goes to the even code, as it does on a GPU."""
    edges, values = _e2m1_table(numbers.device)
    return looked_up(values.to(dtype), torch.bucketize(numbers.contiguous(), edges, out_int32=True))


@functools.cache
def _e2m1_table(device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        values = torch.tensor([*(-value for value in _E2M1[:0:-1]), *_E2M1], device="cpu")
        edges = (values[1:] + values[:-1]) / 2
        edges[::2] = edges[::2].nextafter(values[:-1:2])  # so that a number on such an edge lies above it
        return edges.to(device), values.to(device)


def power_of_two_below(numbers: Tensor) -> Tensor:
    """The largest power of two that is at most each float32 number, and at least 2⁻¹²⁶."""
    return (numbers.view(torch.int32) & _EXPONENT).view(torch.float32).clamp_(min=2.0**-126)


def mx_scale(largest: Tensor) -> Tensor:
    """The scale of an MXFP4 group with this largest magnitude, which then lies from 3.5 up to 7 times the scale."""
    return power_of_two_below(largest / 3.5)


@dataclass(frozen=True)
class FloatFormat(Format):
    """A code is a number's own bits, with the sign in the highest. Scales are positive."""

    number: ClassVar[str]

    def constrained(self, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        return self.rounded({"scale": scale})["scale"], offset

    def decode(self, tensors: dict[str, Tensor], columns: int) -> tuple[Tensor, Parameters]:
        return unpack(tensors["codes"], self.bits, columns), {"scale": self.scales(tensors["scale"])}

    def stored(self, columns: int, tensors: dict[str, Tensor], **options: Any) -> "FloatWeight":
        return FloatWeight(self, columns, tensors)

    def scales(self, stored: Tensor) -> Tensor:
        """The float32 scales that the bytes of `scale` stand for."""
        raise NotImplementedError

    def numbers(self, stored: Tensor) -> Tensor:
        """The float32 numbers that the bytes of `codes` stand for."""
        raise NotImplementedError


@dataclass(frozen=True)
class Fp8Format(FloatFormat):
    """e4m3 numbers, with a 16-bit scale for each row."""

    bits: int = 8
    scale_dtype: str = "bfloat16"
    number = "fp8"

    def codebook(self) -> Sequence[float]:
        """The two codes of NaN stand for the largest numbers here, and are stored as those."""
        return (*_E4M3, *(-value for value in _E4M3))

    def rounded(self, parameters: Parameters) -> Parameters:
        return {"scale": narrowed(parameters["scale"].abs(), getattr(torch, self.scale_dtype)).float()}

    def nearest(self, groups: Tensor, parameters: Parameters) -> Tensor:
        numbers = (groups / parameters["scale"][..., None]).nan_to_num_(0).clamp_(-E4M3_MAX, E4M3_MAX)
        return numbers.to(torch.float8_e4m3fn).view(torch.uint8)

    def encode(self, codes: Tensor, parameters: Parameters) -> dict[str, Tensor]:
        scale = parameters["scale"].to(getattr(torch, self.scale_dtype)).view(torch.int16)
        return {"codes": codes - (codes & 127 == 127).to(torch.uint8), "scale": scale}

    def scales(self, stored: Tensor) -> Tensor:
        return stored.view(getattr(torch, self.scale_dtype)).float()

    def numbers(self, stored: Tensor) -> Tensor:
        return stored.view(torch.float8_e4m3fn).float()


@dataclass(frozen=True)
class Fp4Format(FloatFormat):
    """e2m1 numbers, two to a byte, with a scale of one byte for each group."""

    bits: int = 4
    tried_ratios: ClassVar[tuple[float, ...]]
    """Weighted fitting tries the scales at which a group's largest weight is about these numbers."""

    def codebook(self) -> Sequence[float]:
        return (*_E2M1, *(-value for value in _E2M1))

    def numbers(self, stored: Tensor) -> Tensor:
        """One lookup gives both numbers of a byte, as the two halves of a 64-bit word."""
        codebook = codebook_on(self, stored.device)
        pairs = torch.stack([codebook.expand(16, 16), codebook[:, None].expand(16, 16)], dim=-1)
        return looked_up(pairs.view(torch.int64).flatten(), stored).view(torch.float32)


@dataclass(frozen=True)
class Nvfp4Format(Fp4Format):
    """Groups of 16, whose scale is an e4m3 number divided by the matrix's `global_scale`."""

    group_size: int | None = 16
    global_scale: float = 1.0
    number = "nvfp4"
    tried_ratios = tuple(7 * 2 ** (-step / 10) for step in range(10))

    @classmethod
    def holding(cls, largest: float) -> "Nvfp4Format":
        """The format for weights up to this magnitude, with room for scales half as large again as they need.

        Its global scale is a power of two. That costs e4m3 no precision, and every weight is then exact in bfloat16.
        """
        exponent = math.floor(math.log2(4 * E4M3_MAX / largest)) if 0 < largest < math.inf else 0
        return cls(global_scale=2.0 ** min(exponent, 100))

    def rounded(self, parameters: Parameters) -> Parameters:
        # vLLM's Marlin kernel reads a subnormal scale as zero.
        stored = to_e4m3((parameters["scale"] * self.global_scale).clamp_(min=_E4M3_SMALLEST_NORMAL))
        return {"scale": stored / self.global_scale}

    def encode(self, codes: Tensor, parameters: Parameters) -> dict[str, Tensor]:
        scale = (parameters["scale"] * self.global_scale).to(torch.float8_e4m3fn)
        return {"codes": pack(codes, 4), "scale": scale.view(torch.uint8)}

    def scales(self, stored: Tensor) -> Tensor:
        return stored.view(torch.float8_e4m3fn).float() / self.global_scale


@dataclass(frozen=True)
class Mxfp4Format(Fp4Format):
    """Groups of 32, whose scale is a power of two."""

    group_size: int | None = 32
    number = "mxfp4"
    tried_ratios = (8.0, 4.0)

    def covering(self, low: Tensor, high: Tensor) -> Parameters:
        return {"scale": mx_scale(torch.maximum(-low, high))}

    def rounded(self, parameters: Parameters) -> Parameters:
        return {"scale": power_of_two_below(parameters["scale"] * math.sqrt(2))}

    def encode(self, codes: Tensor, parameters: Parameters) -> dict[str, Tensor]:
        exponent = parameters["scale"].contiguous().view(torch.int32) >> 23
        return {"codes": pack(codes, 4), "scale": exponent.to(torch.uint8)}

    def scales(self, stored: Tensor) -> Tensor:
        return (stored.int() << 23).view(torch.float32)


FLOAT_FORMATS = {cls.number: cls for cls in (Fp8Format, Nvfp4Format, Mxfp4Format)}


class FloatWeight(CodedWeight):
    """Its products restore the matrix. The kernels that multiply by such numbers are a server's."""

    kernel = SIMULATED
    format: FloatFormat
    codes: Tensor
    scale: Tensor

    def restore(self) -> Tensor:
        numbers = self.format.numbers(self.codes).view(self.rows, -1, self.group_size)
        return numbers.mul_(self.format.scales(self.scale)[..., None]).flatten(1)

    def restore_as(self, dtype: torch.dtype) -> Tensor:
        return narrowed(self.restore(), dtype)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.linear(x, self.restore_as(x.dtype), bias)
