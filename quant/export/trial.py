"""Exports a stored row's model, from the node's cache of weights or by quantizing it again."""

import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from quant.config.catalog import method_info
from quant.config.measurement import LayerError
from quant.config.trial import Trial
from quant.data import Data
from quant.export.card import Provenance, Row, sized_format
from quant.export.folder import staged
from quant.export.readback import seal
from quant.export.receipt import Receipt, layers_digest
from quant.export.save import write
from quant.export.source import source_digest
from quant.models.streaming import is_streamed
from quant.models.swap import place
from quant.models.whole import export_dtype
from quant.runtime.loaded_model import LoadedModel
from quant.runtime.pipeline import Quantized
from quant.runtime.quantizer import layers_of, quantize_trial
from quant.runtime.session import Session
from quant.runtime.weight_cache import load_weights
from quant.targets.base import read_runs_on
from quant.targets.container import Container
from quant.targets.predictions import Predictions, predict, tolerance
from quant.targets.registry import CONTAINERS

_CACHE_BYTES = 1 << 30
_MOST_FLOAT32_BYTES = 4 * 10**9
_SAME_ERROR = 1e-4  # a relative tolerance, which allows one code in ten thousand to round the other way


def export_trial(
    trial: Trial,
    row: Row,
    base: Row | None,
    calibration: Callable[[], Data | None],
    folder: Path,
    format: str,
    device: str,
    predicting: bool = True,
    distinct_name: bool = False,
) -> str | None:
    """Exports a trial. If the model differs from the measured one, it returns a warning that the card repeats.

    Unless it is `predicting`, the receipt lacks what is needed to check the export under a runtime.
    With `distinct_name`, an export that is one file has the name that tells it from the model's other sizes.
    """
    container: Container = CONTAINERS[format].load()
    container.check(trial.method, row)
    source = source_digest(trial.model)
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
        copy = partial(loaded.original.adjusted(adjustments).copy, weights)
        expected = None
        if predicting and trial.model.kind == "text":
            expected = _predictions(copy(dtype), loaded, trial, row, container)
        if container.in_export_dtype:
            dtype = export_dtype(loaded.model, loaded.original.held_dtype)
        model = copy(dtype)
        if is_streamed(model):  # its blocks would be cast only as they run
            place(model, "cpu", dtype, loaded.original.held_dtype)
        provenance = Provenance(trial, row, base, warning)
        name = write(model, staging, loaded.preprocessor, format, provenance, distinct_name)
        receipt = {
            "format": format,
            "trial_id": row.get("trial_id", trial.trial_id),
            "name": name,
            "layers": layers_digest(row),
            "source": source,
            "row_bytes": None if warning else _row_bytes(trial, row, format),
            "limit_bytes": round(target * 1e6) if (target := trial.method.target_mb) else None,
            "warning": warning,
            "predictions": expected,
        }
        seal(staging, Receipt.model_validate(receipt))
    return warning


def _row_bytes(trial: Trial, row: Row, format: str) -> int | None:
    size = row.get("file_size_mb")
    if size is None or row.get("runs_on") is None or method_info(trial.method.method).plugin:
        return None
    return round(size * 1e6) if format == sized_format(row) else None


def _predictions(
    scored: Any, loaded: LoadedModel, trial: Trial, row: Row, container: Container
) -> Predictions:
    rounds = {trial.method.activations, trial.method.kv_cache} != {"none"}
    kl, noise = (max(0.0, row.get(column) or 0.0) for column in ("kl_divergence", "kl_noise"))
    allowed = tolerance(container.tolerance, kl, noise, rounds)
    # It is run in the type that it was scored in, unless that is float32 and would take too much memory.
    large = (loaded.model.parameters or 0) * container.loaded_bytes(torch.float32) > _MOST_FLOAT32_BYTES
    dtype = export_dtype(loaded.model, loaded.original.held_dtype) if large else scored.dtype
    name: Any = container.run_dtype(str(dtype).removeprefix("torch."), read_runs_on(row.get("runs_on")))
    longest = container.context_length(scored) or trial.model.max_positions
    return predict(scored, loaded.preprocessor, longest, allowed, name)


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
        types = dict(zip(widths, row.get("layer_types") or [], strict=False))
        return quantize_trial(loaded, trial, calibration, widths=widths, types=types)[0]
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
