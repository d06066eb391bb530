"""One model on one device: quantize it, save it and load it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quant.export import load_quantized, save_quantized
    from quant.runtime.apply import quantize

__all__ = ["load_quantized", "quantize", "save_quantized"]

_HOMES = {
    "quantize": "quant.runtime.apply",
    "load_quantized": "quant.export",
    "save_quantized": "quant.export",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, since planning a sweep needs this package but not torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
