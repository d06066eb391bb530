"""The public names of quantsweep. Each is imported on first use, so this package loads neither torch nor Ray."""

from typing import TYPE_CHECKING

from quant import export_lazily

if TYPE_CHECKING:
    from orchestrator import SweepSpec, load_results, run_sweep
    from orchestrator.store import StoreError
    from quant import load_quantized, quantize, save_quantized
    from quant.errors import DeviceError, InputError, QuantsweepError, UnsupportedError
    from quant.methods.contract import Job, Method
    from quant.models.layers import Layer
    from quant.packing import pack, unpack
    from quant.stored import StoredWeight
    from quant.testing import CHECKS, check_method

__all__ = [
    "CHECKS",
    "DeviceError",
    "InputError",
    "Job",
    "Layer",
    "Method",
    "QuantsweepError",
    "StoreError",
    "StoredWeight",
    "SweepSpec",
    "UnsupportedError",
    "check_method",
    "load_quantized",
    "load_results",
    "pack",
    "quantize",
    "run_sweep",
    "save_quantized",
    "unpack",
]

export_lazily(
    __name__,
    {
        "orchestrator": ["SweepSpec", "load_results", "run_sweep"],
        "orchestrator.store": ["StoreError"],
        "quant": ["load_quantized", "quantize", "save_quantized"],
        "quant.errors": ["DeviceError", "InputError", "QuantsweepError", "UnsupportedError"],
        "quant.methods.contract": ["Job", "Method"],
        "quant.models.layers": ["Layer"],
        "quant.packing": ["pack", "unpack"],
        "quant.stored": ["StoredWeight"],
        "quant.testing": ["CHECKS", "check_method"],
    },
)
