"""Attention that reads its keys and values as llama.cpp's quantized KV cache gives them back."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from quant.models.kv_cache import attention_modules, intercept
from quant.targets.gguf import CACHE_TYPE

_BLOCK = 32
_ROTATED = 64  # llama.cpp rotates the heads whose size this divides, which spreads their outliers


def quantize_cache(model: Any, kind: str) -> None:
    """Changes a copy of a model. `kind` is `q8_0` or `q4_0`."""
    for attention in attention_modules(model).values():
        setattr(attention, CACHE_TYPE, kind)
        intercept(attention, _cached)


def rounded(states: Tensor, kind: str) -> Tensor:
    """Rounds float32 numbers in blocks along their last axis, each block by its own largest number."""
    blocks = states.unflatten(-1, (-1, _BLOCK))
    peak = blocks.gather(-1, blocks.abs().argmax(dim=-1, keepdim=True))
    step, lowest, highest = (peak.abs() / 127, -127, 127) if kind == "q8_0" else (peak / -8, -8, 7)
    codes = (blocks / step).nan_to_num_(0).round_().clamp_(lowest, highest)
    return (codes * step.half().float()).flatten(-2)


def _cached(attention: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Keys are rotated in the longest runs that a power of two allows, and values in the shortest."""
    kind, size = getattr(attention, CACHE_TYPE), keys.shape[-1]
    return _through(keys, kind, size & -size), _through(values, kind, _ROTATED)


def _through(states: Tensor, kind: str, run: int) -> Tensor:
    if states.shape[-1] % _ROTATED:
        return rounded(states.float(), kind).to(states)
    rotation = _hadamard(run, states.device)  # which is its own inverse
    held = rounded(states.float().unflatten(-1, (-1, run)) @ rotation, kind)
    return (held @ rotation).flatten(-2).to(states)


@functools.cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device=device) / 2**0.5
    return functools.reduce(torch.kron, [pair] * (size.bit_length() - 1))
