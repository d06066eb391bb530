"""What a row says about its export: the size of the file, and the runtimes that load it."""

from typing import Any

import torch

from quant.config.catalog import method_info
from quant.config.measurement import Measurement
from quant.config.trial import Trial
from quant.errors import UnsupportedError
from quant.models.checkpoint import weight_files
from quant.models.original import Original
from quant.models.sources import fetch_model
from quant.models.whole import with_towers
from quant.runtime.pipeline import Quantized
from quant.targets.compressed.layout import CompressedLayout, served_model
from quant.targets.compressed.runtimes import verdict
from quant.targets.compressed.served import has_exact_scales, scheme_of
from quant.targets.packed.layout import PackedLayout


def describe_export(
    row: Measurement, trial: Trial, model: Any, quantized: Quantized, original: Original
) -> None:
    """Fills in `file_size_mb`, `original_size_mb` and `runs_on`, and notes why a server would reject the export."""
    method, info = quantized.method, method_info(trial.method.method)
    source = trial.model.base or trial.model  # an adapter is shipped merged, at the size of its base
    size = sum(path.stat().st_size for path in weight_files(fetch_model(source)))
    row.original_size_mb, row.runs_on = size / 1e6, []
    model = with_towers(model)
    if not trial.method.quantizes:
        row.runs_on = verdict(served_model(model, method.export_dtype, [])).runs_on
    elif own := method.file_bytes(quantized.weights):
        size, row.runs_on = own, ["llama.cpp"] * (info.export_format == "gguf")
    elif layout := _servable(row, trial, model, quantized, original.held_dtype):
        size = layout.file_bytes()
    else:
        size = PackedLayout.of(model).file_bytes(method.compute_dtype, original.held_dtype)
    row.file_size_mb = size / 1e6


def _servable(
    row: Measurement, trial: Trial, model: Any, quantized: Quantized, held_dtype: torch.dtype
) -> CompressedLayout | None:
    """The compressed-tensors export, if a runtime loads it. Weights of a kind that none knows need no note."""
    weights, dtype = quantized.weights.values(), quantized.method.export_dtype
    if not all(map(scheme_of, weights)):
        return None
    try:
        layout = CompressedLayout.of(model, dtype, held_dtype)
    except UnsupportedError as cause:
        row.note(f"It has no compressed-tensors export for vLLM, because {cause}.")
        return None
    row.runs_on, notes = verdict(layout.model)
    for sentence in notes:
        row.note(sentence)
    if row.runs_on and not all(has_exact_scales(stored, dtype) for stored in weights):
        remedy = "served_scales" in method_info(trial.method.method).settings
        advice = "; `served_scales: true` scores them so" if remedy else ""
        row.note(f"Its compressed-tensors export rounds the scales to {layout.model.dtype}{advice}.")
    return layout if row.runs_on else None
