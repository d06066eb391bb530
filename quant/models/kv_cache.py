"""Attention that reads its keys and values as an FP8 cache would give them back."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from quant.formats.floats import to_e4m3

SCALES = ("k_scale", "v_scale")
"""The buffers of an attention module whose cache is quantized. compressed-tensors gives them the same names."""
_CACHE_ARGUMENTS = ("cache", "past_key_values", "past_key_value", "layer_past")

Transform = Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]


def attention_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The innermost attention modules that are handed a cache, by path."""
    found = {
        path: module
        for path, module in model.named_modules()
        if "attention" in type(module).__name__.lower() and _cache_argument(module)
    }
    return {
        path: module for path, module in found.items() if not any(p.startswith(f"{path}.") for p in found)
    }


def quantized_caches(model: nn.Module) -> dict[str, nn.Module]:
    """The attention modules whose cache is quantized, by path."""
    return {path: module for path, module in model.named_modules() if SCALES[0] in module._buffers}


def quantize_cache(attention: nn.Module) -> None:
    """From now on the module rounds keys and values by its two scales, which the caller fills in."""
    for name in SCALES:
        attention.register_buffer(name, torch.ones(1, device="cpu"))
    intercept(attention, _rounded)


def intercept(attention: nn.Module, transform: Transform) -> RemovableHandle:
    """Passes new keys and values through `transform` before attention reads them, with a cache or without one."""
    hook = partial(_replace_cache, transform, str(_cache_argument(attention)))
    return attention.register_forward_pre_hook(hook, with_kwargs=True)


def _cache_argument(module: nn.Module) -> str | None:
    parameters = inspect.signature(module.forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in parameters), None)


def _replace_cache(transform: Transform, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
    call = inspect.signature(module.forward).bind(*args, **kwargs)
    call.arguments[name] = _Cache(call.arguments.get(name), partial(transform, module))
    return call.args, call.kwargs


def _rounded(attention: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    k_scale, v_scale = (attention.get_buffer(name).float() for name in SCALES)
    return (to_e4m3(keys / k_scale) * k_scale).to(keys), (to_e4m3(values / v_scale) * v_scale).to(values)


class _Cache:
    """Stands in front of the model's own cache. In a pass that has none, it keeps nothing."""

    def __init__(self, cache: Any, transform: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
        self._cache, self._transform = cache, transform

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        states = self._transform(keys, values)
        return states if self._cache is None else self._cache.update(*states, *args, **kwargs)

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        """Llama 4 asks for it in its blocks without RoPE."""
        return 0 if self._cache is None else self._cache.get_seq_length(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)
