"""Multiplies by packed weights, and chooses the kernel that does it."""

import functools
import importlib
import subprocess
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quant.errors import DeviceError
from quant.formats.kernels import checks, trust
from quant.formats.kernels.operands import Packed, operands
from quant.stored import narrowed

FUSED_TOKENS = 4
"""A fused product decodes the weights again for each token. Past this many, restoring them once is faster."""
# A large layer is restored this many weights at a time, so that it stays in the cache and needs no fresh pages.
_CPU_BLOCK = 1 << 22
_OLDEST_GPU = (8, 0)  # the oldest compute capability that Triton supports


def linear(weight: Packed, x: Tensor, bias: Tensor | None) -> Tensor:
    """Returns x · Wᵀ + bias in x's type, and sets `weight.kernel` to the name of the kernel that ran."""
    # A traced program must not come to depend on the number of tokens.
    few = not torch.compiler.is_compiling() and 0 < x.numel() <= FUSED_TOKENS * weight.columns
    fused = few and not _differentiated(x, bias)
    backend = _backend(weight, x.device, x.dtype, fused, bias)
    if backend is None:
        ran, out = "plain", functional.linear(x, narrowed(weight.restore_plain(), x.dtype), bias)
    elif fused:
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


def triton_serves(
    kernel: str,
    device: torch.device,
    variant: Hashable,
    check: Callable[[], str | None],
    forced: bool = False,
) -> bool:
    """Whether Triton runs on this device, and a variant of a kernel has passed its `check` there.

    If not, the caller takes the plain path, which is noted. If the kernel is `forced`, this raises instead.
    """
    cause = triton_obstacle(device) or trust.fault(kernel, device, variant, check)
    if cause and forced:
        raise DeviceError(cause)
    if cause and device.type == "cuda":
        trust.note_plain_path(cause)
    return not cause


def block_rounder(columns: Any, plain: checks.Rounder) -> Callable[[int, Tensor], None]:
    """Returns the function that rounds a block of `quant.algorithms.gptq.Columns`: Triton's, or else `plain`'s."""

    def kernel(columns: Any) -> Callable[[int, Tensor], None]:
        return functools.partial(_load("gpu.rounding").round_block, columns)

    check = functools.partial(checks.rounding, kernel, plain, columns)
    served = not columns.weight.is_cpu and triton_serves(
        "GPTQ rounding", columns.weight.device, checks.rounding_variant(columns), check
    )
    return (kernel if served else plain)(columns)


def _backend(
    weight: Packed, device: torch.device, dtype: torch.dtype, fused: bool = False, bias: Tensor | None = None
) -> ModuleType | None:
    """Returns the compiled back end, or None for the plain path, which `torch.compile` can trace."""
    if weight.kernel_choice == "plain" or dtype is torch.float64 or torch.compiler.is_compiling():
        return None
    if weight.kernel_choice == "auto" and device.type == "cpu":
        return _load("cpu")

    def check() -> str | None:
        operands(weight, device, None, bias)  # a caller's mistake is not the kernel's
        if fused:
            return checks.multiplying(_load("gpu"), weight, dtype, bias)
        return checks.restoring(_load("gpu"), weight, dtype)

    held = weight._buffers
    form = weight.bits, weight.group_size, weight.function, held["zero"] is None, held["column_scale"] is None
    variant = weight.rows, weight.columns, form, dtype, bias.dtype if fused and bias is not None else None
    kernel, forced = "decoding" if fused else "restoring", weight.kernel_choice == "triton"
    return _load("gpu") if triton_serves(kernel, device, variant, check, forced) else None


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
