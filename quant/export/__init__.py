"""Saves a quantized model in one of the containers, and loads the packed format."""

from quant.export.save import save_quantized
from quant.targets.packed.reader import load_quantized

__all__ = ["load_quantized", "save_quantized"]
