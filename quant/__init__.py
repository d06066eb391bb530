"""Quantizes, measures, saves and loads one model on one device."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quant.export import load_quantized, save_quantized
    from quant.runtime.apply import quantize

__all__ = ["load_quantized", "quantize", "save_quantized"]


def export_lazily(package: str, modules: Mapping[str, Sequence[str]]) -> None:
    """Makes a package re-export the names listed under each module, and import a module only on first use.

    Planning a sweep and printing `--help` then load neither torch nor Ray.
    """
    namespace = vars(sys.modules[package])
    sources = {name: module for module, names in modules.items() for name in names}

    def find(name: str) -> Any:
        if name not in sources:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(sources[name]), name)

    namespace.update(__getattr__=find, __dir__=lambda: list(sources))


export_lazily(
    __name__, {"quant.export": ["load_quantized", "save_quantized"], "quant.runtime.apply": ["quantize"]}
)
