"""The product of a layer's inputs and its weights, by the fastest way that a step's accuracy allows on a CPU."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor, nn

from quant.config.hardware import cpu_name

Accuracy = Literal["plain", "float32", "bfloat16"]
"""`plain` is torch's own product. `float32` may sum in another order, and `bfloat16` may round both operands."""

_FEW_TOKENS = 256  # up to here, reading the weights takes much of the time
_PART = 1 << 20  # so many weights are widened at a time, which the processor's cache holds

_accuracy: ContextVar[Accuracy] = ContextVar("accuracy", default="plain")


@contextlib.contextmanager
def accurate_to(accuracy: Accuracy) -> Iterator[None]:
    """Within this, `linear` may be as inexact as that."""
    token = _accuracy.set(accuracy)
    try:
        yield
    finally:
        _accuracy.reset(token)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x · Wᵀ + bias in x's type. The weights may be held in a narrower one."""
    accuracy = _accuracy.get()
    if accuracy == "plain" or not x.is_cpu or x.dtype != torch.float32 or not x.numel():
        return nn.functional.linear(x, weight.to(x.dtype), bias)
    y = _Product.apply(x, weight, accuracy)
    return y if bias is None else y + bias


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Adds a · b to the total. All three are float32, and so is the arithmetic."""
    if _accuracy.get() != "plain" and total.is_cpu and b.numel() and _onednn_is_faster():
        total += _by_onednn(a, b.T)
    else:
        total.addmm_(a, b)


def _by_onednn(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), None, "none", [], "")


class _Product(torch.autograd.Function):
    """Keeps the weights for the backward pass as they were given, and not widened."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, accuracy: Accuracy) -> Tensor:
        ctx.accuracy = accuracy
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        y = x.new_empty(*x.shape[:-1], len(weight))
        _multiply(x.reshape(-1, x.shape[-1]), weight, accuracy, y.view(-1, len(weight)))
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        flat, by_x = gradient.reshape(-1, len(weight)), None
        if ctx.needs_input_grad[0]:
            by_x = flat.new_zeros(len(flat), weight.shape[1])
            for rows, part in _parts(weight, len(flat), _dtype(ctx.accuracy)):
                by_x += flat[:, rows].to(part.dtype) @ part
            by_x = by_x.view(*gradient.shape[:-1], -1)
        return by_x, None if x is None else (flat.T @ x.reshape(len(flat), -1)).to(weight.dtype), None


def _multiply(x: Tensor, weight: Tensor, accuracy: Accuracy, into: Tensor) -> None:
    x = x.to(_dtype(accuracy)).contiguous()
    by_onednn = x.dtype == torch.float32 and _onednn_is_faster()
    for rows, part in _parts(weight, len(x), x.dtype):
        if by_onednn:
            into[:, rows] = _by_onednn(x, part)
        elif x.dtype == torch.float32:
            torch.mm(x, part.T, out=into[:, rows])
        else:
            into[:, rows] = x @ part.T


def _parts(weight: Tensor, tokens: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    size = _PART if tokens <= _FEW_TOKENS else 4 * _PART
    step = len(weight) if weight.dtype == dtype else max(64, size // weight.shape[1] // 64 * 64)
    for start in range(0, len(weight), step):
        yield slice(start, start + step), weight[start : start + step].to(dtype)


def _dtype(accuracy: Accuracy) -> torch.dtype:
    return torch.bfloat16 if accuracy == "bfloat16" and _has_bfloat16() else torch.float32


@functools.cache
def _has_bfloat16() -> bool:
    """Without instructions of its own, bfloat16 is many times slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


@functools.cache
def _onednn_is_faster() -> bool:
    """torch takes MKL, which leaves the AVX-512 of AMD's processors unused.

    It is a rule and not a timing, so that one machine always gives the same sums.
    """
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    return "AMD" in cpu_name() and torch.backends.cpu.get_cpu_capability() == "AVX512"
