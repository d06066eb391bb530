"""Quantizes a stored row's model again, and exports it."""

import math
from pathlib import Path

import torch

from quant.config.measurement import LayerError
from quant.config.trial import Trial
from quant.data import Data
from quant.export.card import Provenance, Row
from quant.export.compressed import check_method
from quant.export.folder import staged
from quant.export.save import write
from quant.models.streaming import is_streamed
from quant.models.swap import place
from quant.runtime.quantizer import quantize_trial
from quant.runtime.session import Session

_CACHE_BYTES = 1 << 30
_SAME_ERROR = 1e-4  # a relative tolerance, which allows one code in ten thousand to round the other way


def export_trial(
    trial: Trial, row: Row, base: Row | None, calibration: Data | None, folder: Path, format: str, device: str
) -> str | None:
    """Exports a trial. If the model differs from the measured one, it returns a warning that the card repeats."""
    if format == "compressed-tensors":
        check_method(trial.method)
    session = Session(device, _CACHE_BYTES)
    portable = trial.model_copy(update={"eval": trial.eval.model_copy(update={"kernel": "auto"})})
    here = trial if device == trial.device else portable
    threads = torch.get_num_threads()
    with staged(folder) as staging:
        try:
            # Sums depend on how they are split among threads, and rounding magnifies their last bits.
            torch.set_num_threads(row.get("threads") or threads)
            torch.manual_seed(trial.seed)
            loaded = session.load(here)
            widths = {layer["name"]: layer["bits"] for layer in row.get("layer_errors") or []}
            quantized, _ = quantize_trial(loaded, here, calibration, widths=widths)
        finally:
            torch.set_num_threads(threads)
        warning = _difference(quantized.layer_errors(), row.get("layer_errors") or [])
        model = loaded.original.copy(quantized.weights, quantized.method.compute_dtype)
        if is_streamed(model):  # its blocks would be cast only as they run
            place(model, "cpu", quantized.method.compute_dtype, loaded.original.held_dtype)
        write(model, staging, loaded.preprocessor, format, Provenance(trial, row, base, warning))
    return warning


def _difference(now: list[LayerError], then: list[LayerError]) -> str | None:
    """Warns of layers whose codes changed. It compares their errors, which identify the codes."""
    before = {layer["name"]: layer["error"] for layer in then}
    changed = sum(
        not math.isclose(layer["error"], before.get(layer["name"], math.nan), rel_tol=_SAME_ERROR)
        for layer in now
    )
    if not changed:
        return None
    return (
        f"{changed} of the {len(now)} layers came out differently from those that were measured, as happens "
        "on other hardware or library versions, so the row's scores are only near this model's."
    )
