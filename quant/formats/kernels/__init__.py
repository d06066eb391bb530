"""Multiplies by packed weights, and chooses the kernel that does it."""

import functools
import importlib
import subprocess
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from quant.errors import DeviceError
from quant.formats.kernels.operands import Packed
from quant.stored import narrowed

FUSED_TOKENS = 4
"""A fused product decodes the weights again for each token. Past this many, restoring them once is faster."""
# A large layer is restored this many weights at a time, so that it stays in the cache and needs no fresh pages.
_CPU_BLOCK = 1 << 22
_OLDEST_GPU = (8, 0)  # the oldest compute capability that Triton supports


def linear(weight: Packed, x: Tensor, bias: Tensor | None) -> Tensor:
    """Returns x · Wᵀ + bias in x's type, and sets `weight.kernel` to the name of the kernel that ran."""
    backend = _backend(weight, x.device, x.dtype)
    if backend is None:
        ran, out = "plain", functional.linear(x, narrowed(weight.restore_plain(), x.dtype), bias)
    elif 0 < x.numel() <= FUSED_TOKENS * weight.columns and not _differentiated(x, bias):
        ran, out = backend.name(), backend.multiply(weight, x, bias)
    else:
        ran, out = f"{backend.name()}-restore", _by_blocks(backend, weight, x, bias)
    if weight.kernel != ran:  # setting a module's attribute is slow
        weight.kernel = ran
    return out


def restore(weight: Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    """Restores the matrix by the fastest allowed path. It equals `weight.restore_plain()` up to float32 rounding."""
    backend = _backend(weight, weight.codes.device, dtype)
    if backend is None:
        return narrowed(weight.restore_plain(), dtype)
    return backend.restore(weight, 0, weight.rows, dtype)


@functools.cache
def triton_obstacle(device: torch.device) -> str | None:
    """Returns why Triton cannot be used on this device, or None if it can. `meta` stands in for a GPU."""
    try:
        triton = importlib.import_module("triton")
    except ImportError:
        return "the triton kernel needs Triton, which torch's CUDA builds for Linux bring"
    if device.type == "meta" or (device.type == "cpu" and triton.knobs.runtime.interpret):
        return None
    if device.type != "cuda":
        return f"the triton kernel runs on CUDA, and this model is on {device}"
    if (found := torch.cuda.get_device_capability(device)) < _OLDEST_GPU:
        return (
            f"the triton kernel needs compute capability 8.0 or later, and this GPU has {found[0]}.{found[1]}"
        )
    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's own extension with a C compiler
    except (RuntimeError, OSError, ImportError, AssertionError, subprocess.SubprocessError) as error:
        return f"Triton cannot start, which is usually for lack of a C compiler or Python's headers: {error}"
    return None


def _backend(weight: Packed, device: torch.device, dtype: torch.dtype) -> ModuleType | None:
    """Returns the compiled back end, or None for the plain path, which `torch.compile` can trace."""
    if weight.kernel_choice == "plain" or dtype is torch.float64 or torch.compiler.is_compiling():
        return None
    if weight.kernel_choice == "auto" and device.type == "cpu":
        return _load("cpu")
    obstacle = triton_obstacle(device)
    if obstacle and weight.kernel_choice == "triton":
        raise DeviceError(obstacle)
    return None if obstacle else _load("gpu")


@functools.cache
def _load(name: str) -> ModuleType:
    return importlib.import_module(f"quant.formats.kernels.{name}")


def _differentiated(x: Tensor, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))


def _by_blocks(backend: ModuleType, weight: Packed, x: Tensor, bias: Tensor | None) -> Tensor:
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
