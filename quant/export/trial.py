"""Exports a stored row's model, from the node's cache of weights or by quantizing it again."""

import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from quant.config.catalog import method_info
from quant.config.measurement import LayerError
from quant.config.trial import Trial
from quant.data import Data
from quant.errors import InputError
from quant.export.card import Provenance, Row
from quant.export.compressed import HOLDS, refusal
from quant.export.folder import staged
from quant.export.packed import WEIGHTS_ONLY
from quant.export.save import write
from quant.models.streaming import is_streamed
from quant.models.swap import place
from quant.runtime.loaded_model import LoadedModel
from quant.runtime.pipeline import Quantized
from quant.runtime.quantizer import export_dtype, layers_of, quantize_trial
from quant.runtime.session import Session
from quant.runtime.weight_cache import load_weights

_CACHE_BYTES = 1 << 30
_SAME_ERROR = 1e-4  # a relative tolerance, which allows one code in ten thousand to round the other way


def export_trial(
    trial: Trial,
    row: Row,
    base: Row | None,
    calibration: Callable[[], Data | None],
    folder: Path,
    format: str,
    device: str,
) -> str | None:
    """Exports a trial. If the model differs from the measured one, it returns a warning that the card repeats."""
    _check_format(trial, row, format)
    errors, warning = row.get("layer_errors") or [], None
    dtype = getattr(torch, row.get("compute_dtype") or trial.dtype)
    earlier = method_info(trial.method.method).earlier_versions.get(trial.method_version, {})
    today = trial.model_copy(update={"method": trial.method.model_copy(update=earlier)})
    with staged(folder) as staging:
        loaded, here = _loaded(today, "cpu")
        cached = trial.calibration and load_weights(trial.trial_id, errors, partial(layers_of, loaded, here))
        if cached:
            weights, adjustments = cached
        else:
            data = calibration()
            print(f"Quantizing {trial.model.name} again, as it was measured.", file=sys.stderr)
            loaded, here = (loaded, here) if device == "cpu" else _loaded(today, device)
            quantized = _quantized_again(loaded, here, row, data)
            weights, adjustments, dtype = (
                quantized.weights,
                quantized.adjustments,
                quantized.method.compute_dtype,
            )
            warning = _difference(quantized.layer_errors(), errors)
        if format == "compressed-tensors":
            dtype = export_dtype(loaded)
        model = loaded.original.adjusted(adjustments).copy(weights, dtype)
        if is_streamed(model):  # its blocks would be cast only as they run
            place(model, "cpu", dtype, loaded.original.held_dtype)
        write(model, staging, loaded.preprocessor, format, Provenance(trial, row, base, warning))
    return warning


def _check_format(trial: Trial, row: Row, format: str) -> None:
    """Refuses, before any work is done, what the row shows that the format's writer would refuse."""
    runtimes = row.get("runs_on")
    if format == "compressed-tensors" and runtimes is not None and set(runtimes) <= {"llama.cpp"}:
        if "vLLM" in (row.get("notes") or ""):
            raise refusal(row["notes"])
        raise refusal(f"{HOLDS}, but {trial.method.label} does not store its weights so.")
    if format == "hf" and {trial.method.activations, trial.method.kv_cache} != {"none"}:
        raise InputError(WEIGHTS_ONLY)
    if format == "gguf" and method_info(trial.method.method).export_format != format:
        raise InputError(
            f"a GGUF file holds only what the method gguf makes, and this trial is {trial.method.label}"
        )


def _loaded(trial: Trial, device: str) -> tuple[LoadedModel, Trial]:
    if device != trial.device:
        trial = trial.model_copy(update={"eval": trial.eval.model_copy(update={"kernel": "auto"})})
    return Session(device, _CACHE_BYTES).load(trial), trial


def _quantized_again(loaded: LoadedModel, trial: Trial, row: Row, calibration: Data | None) -> Quantized:
    threads = torch.get_num_threads()
    try:
        # Sums depend on how they are split among threads, and rounding magnifies their last bits.
        torch.set_num_threads(row.get("threads") or threads)
        torch.manual_seed(trial.seed)
        widths = {layer["name"]: layer["bits"] for layer in row.get("layer_errors") or []}
        return quantize_trial(loaded, trial, calibration, widths=widths)[0]
    finally:
        torch.set_num_threads(threads)


def _difference(now: list[LayerError], then: list[LayerError]) -> str | None:
    """Warns of layers whose codes changed. It compares their errors, which identify the codes."""
    before = {layer["name"]: layer["error"] for layer in then}
    changed = sum(
        not math.isclose(layer["error"], before.get(layer["name"], math.nan), rel_tol=_SAME_ERROR)
        for layer in now
    )
    changed += len(before.keys() - {layer["name"] for layer in now})
    if not changed:
        return None
    return (
        f"{changed} of the {max(len(now), len(then))} layers came out differently from those that were "
        "measured, as happens on other hardware or library versions, so the row's scores are only near this model's."
    )
