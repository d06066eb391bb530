"""Products with a packed weight, and the choice of what runs them."""

import functools
import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from quant.errors import DeviceError
from quant.modules import narrowed

if TYPE_CHECKING:
    from quant.packed import PackedWeight

FUSED_TOKENS = 4
"""A fused product decodes the weights again for each token. Past this many, restoring them once is faster."""
# Restored this many weights at a time, a large layer stays in the cache and needs no fresh pages.
_CPU_BLOCK = 1 << 22


def linear(weight: "PackedWeight", x: Tensor, bias: Tensor | None) -> Tensor:
    """x · Wᵀ + bias, in x's type. Sets `weight.kernel` to what ran."""
    backend = _backend(weight, x)
    if backend is None:
        ran, out = "plain", functional.linear(x, narrowed(weight.restore(), x.dtype), bias)
    elif 0 < x.numel() <= FUSED_TOKENS * weight.columns and not _differentiated(x, bias):
        ran, out = backend.name(), backend.multiply(weight, x, bias)
    else:
        ran, out = f"{backend.name()}-restore", _by_blocks(backend, weight, x, bias)
    if weight.kernel != ran:  # setting a module's attribute is slow
        weight.kernel = ran
    return out


def restore(weight: "PackedWeight") -> Tensor:
    """What `weight.restore()` gives, to float32's rounding, by the fastest path that is allowed."""
    backend = _backend(weight, weight.codes)
    return weight.restore() if backend is None else backend.restore(weight, 0, weight.rows, torch.float32)


def _backend(weight: "PackedWeight", x: Tensor) -> ModuleType | None:
    """The compiled path for this input, or None for the plain one, which `torch.compile` can trace."""
    if weight.kernel_choice == "plain" or x.dtype is torch.float64 or torch.compiler.is_compiling():
        return None
    if weight.kernel_choice == "triton":
        return _load("gpu")
    return _load("cpu") if x.is_cpu else None


@functools.cache
def _load(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"quant.kernels.{name}")
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise DeviceError(
            "the triton kernel needs Triton, which torch's CUDA builds for Linux bring"
        ) from error


def _differentiated(x: Tensor, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))


def _by_blocks(backend: ModuleType, weight: "PackedWeight", x: Tensor, bias: Tensor | None) -> Tensor:
    step = max(1, _CPU_BLOCK // weight.columns) if x.is_cpu else weight.rows
    blocks = [
        functional.linear(
            x,
            backend.restore(weight, start, min(start + step, weight.rows), x.dtype),
            None if bias is None else bias[start : start + step],
        )
        for start in range(0, weight.rows, step)
    ]
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=-1)
