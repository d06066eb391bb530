"""The one place where Triton kernels are launched, so that a test without a GPU can count the launches."""

import contextlib
from typing import Any

import torch
import triton

from quant.errors import DeviceError


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **options: Any) -> None:
    """Queues a kernel on the device's current stream, and does not wait for it."""
    on_cuda = device.type == "cuda"
    if not on_cuda and not triton.knobs.runtime.interpret:
        raise DeviceError(f"the triton kernel runs on CUDA, and this model is on {device}")
    with torch.cuda.device(device) if on_cuda else contextlib.nullcontext():
        kernel[grid](*arguments, **options)
