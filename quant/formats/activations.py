"""A layer's inputs, rounded as a server's kernel rounds them before it multiplies."""

import torch
from torch import Tensor

from quant.formats.floats import E2M1_MAX, E4M3_MAX, mx_scale, power_of_two_below, to_e2m1, to_e4m3
from quant.stored import SIMULATED, StoredWeight, narrowed

_LARGEST = {"int8": 127.0, "fp8": E4M3_MAX}
_GROUP_SIZES = {"nvfp4": 16, "mxfp4": 32}
_TINY = 2.0**-100


def static_scale(number: str, largest: Tensor, dtype: torch.dtype) -> Tensor:
    """The float32 scale [1] for values up to this magnitude, as a 16-bit `dtype` will hold it.

    For `nvfp4` it is the global scale, by which the groups' own scales are multiplied to be stored.
    """
    largest = largest.float().reshape(1)
    largest = torch.where(largest > 0, largest, 1.0)
    if number == "nvfp4":
        return power_of_two_below(E4M3_MAX * E2M1_MAX / largest.clamp(min=_TINY))
    least = torch.finfo(dtype).smallest_normal
    return narrowed((largest / _LARGEST[number]).clamp(min=least), dtype).float()


def rounded(x: Tensor, number: str, scale: Tensor | None = None) -> Tensor:
    """The values that a kernel multiplies in place of x. Without a static scale, each token gets its own."""
    if number in _GROUP_SIZES:
        groups = x.unflatten(-1, (-1, _GROUP_SIZES[number]))
        if scale is None:
            step = mx_scale(_largest(groups))
        else:
            step = (to_e4m3(_largest(groups) * (scale / E2M1_MAX)) / scale).clamp_(min=_TINY)
        numbers = to_e2m1(groups / step, x.dtype)
        return torch.mul(numbers, step, out=numbers).flatten(-2)
    step = _largest(x).div_(_LARGEST[number]).clamp_(min=_TINY) if scale is None else scale
    numbers = to_e4m3(x / step) if number == "fp8" else (x / step).round_()
    if number == "int8" and scale is not None:
        numbers.clamp_(-128, 127)
    return torch.mul(numbers, step, out=torch.empty_like(x))


def _largest(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, torch.inf, dim=-1, keepdim=True).float()


class WithRoundedInputs(StoredWeight):
    """A stored weight whose inputs are quantized. It still multiplies in floating point."""

    kernel = SIMULATED
    input_scale: Tensor | None
    """The bits of the float32 `static_scale`, held as an integer so that `model.to(dtype)` leaves them alone."""

    def __init__(self, weight: StoredWeight, number: str, input_scale: Tensor | None = None) -> None:
        super().__init__(weight.rows, weight.columns, weight.bits)
        self.weight, self.number, self.function = weight, number, weight.function
        self.register_buffer("input_scale", None if input_scale is None else input_scale.view(torch.int32))

    @property
    def static_scale(self) -> Tensor | None:
        return None if self.input_scale is None else self.input_scale.view(torch.float32)

    def restore(self) -> Tensor:
        return self.weight.restore()

    def restore_as(self, dtype: torch.dtype) -> Tensor:
        return self.weight.restore_as(dtype)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        inputs = rounded(x.detach(), self.number, self.static_scale)
        if x.requires_grad:  # the gradient passes through the rounding as if it were not there
            inputs = inputs + (x - x.detach())
        return self.weight(inputs, bias)


def unwrapped(stored: StoredWeight) -> StoredWeight:
    """The weight itself, without any rounding of its inputs."""
    return stored.weight if isinstance(stored, WithRoundedInputs) else stored
