"""A transformers model as llama.cpp sees it: its metadata, its tensors, their types and the file's size."""

import importlib
from typing import TYPE_CHECKING, Any

from quant.models.gguf.mixes import BLOCK_TYPES, MIX_NAMES, Fallback, fall_back

if TYPE_CHECKING:
    from quant.models.gguf.description import GgufModel, check_exportable, describe
    from quant.models.gguf.tensors import GgufTensor

__all__ = [
    "BLOCK_TYPES",
    "MIX_NAMES",
    "Fallback",
    "GgufModel",
    "GgufTensor",
    "check_exportable",
    "describe",
    "fall_back",
]


def __getattr__(name: str) -> Any:
    """Imports on first use, since validating a spec needs the names of the types but not the gguf package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.description"), name)
