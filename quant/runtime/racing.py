"""Quick looks at a trial on validation text, for a search to drop the losers by."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from quant.algorithms.calibration import statistics
from quant.config.measurement import Forecast, Measurement, Validation
from quant.config.trial import Trial
from quant.data import Data
from quant.data.corpus import RACE_WINDOW, evenly_spaced
from quant.errors import InputError, UnsupportedError
from quant.methods.codebook import CodebookMethod
from quant.methods.contract import Job
from quant.metrics import language
from quant.metrics.layout import content_key
from quant.models.whole import export_dtype
from quant.progress import phase
from quant.runtime.loaded_model import LoadedModel
from quant.runtime.pipeline import Quantized, forecast_layers
from quant.runtime.quantizer import calibration_of, keep, layers_of, method_of, quantize_trial
from quant.runtime.shipping import describe_export
from quant.runtime.tokens import RaceWindows, model_inputs, token_source

_SCREEN_WINDOWS = 4
_SCREEN_ROWS = 16


def race_windows(
    loaded: LoadedModel, trial: Trial, validation: Data, reserved: int, length: int = RACE_WINDOW
) -> RaceWindows:
    """Windows in a seeded order, from the data that calibration's `reserved` windows leave."""
    if trial.model.kind != "text" or validation.kind != "text":
        raise InputError("a search needs a text model")
    return token_source(trial, loaded, validation, "the validation text").race_windows(reserved, length)


def validate(loaded: LoadedModel, trial: Trial, windows: RaceWindows, calibration: Data | None) -> Validation:
    """`score_windows`, with what the trial's row will say of its export."""
    if len(windows) < 2:
        raise InputError(
            "calibration leaves fewer than two windows of the validation text, and a search never picks on "
            "the test text; lower calibration.windows or eval.window, or give more text"
        )
    scores, quantized, seconds = _scored(loaded, trial, windows, calibration, ())
    shipped = _shipped(loaded, trial, quantized)
    keep(loaded, trial, quantized, seconds)  # last, since any copy of the model brings them to the device
    return Validation(*shipped, scores)


@torch.no_grad()
def forecast(loaded: LoadedModel, trial: Trial, calibration: Data | None) -> Forecast | None:
    """The trial's size, runtimes and rough KL without quantizing, if its method can tell them."""
    if (data := calibration_of(loaded, trial, calibration)) is None:
        return None
    method = method_of(loaded, trial)
    method.export_dtype = export_dtype(loaded.model, loaded.original.held_dtype)
    try:
        layers = method.select(loaded.original.model, trial.layers)
        found = forecast_layers(loaded.original, layers, method, data)
    except UnsupportedError:
        return None  # its row will say so
    return found and Forecast(*_shipped(loaded, trial, found[0]), found[1])


def _shipped(loaded: LoadedModel, trial: Trial, quantized: Quantized) -> tuple[float, list[str]]:
    row = Measurement()
    describe_export(row, trial, quantized.model(loaded.original), quantized, loaded.original)
    assert row.file_size_mb is not None and row.runs_on is not None
    return row.file_size_mb, row.runs_on


def score_windows(
    loaded: LoadedModel,
    trial: Trial,
    windows: RaceWindows,
    calibration: Data | None,
    siblings: Sequence[Trial],
) -> tuple[list[float], Quantized]:
    """The KL divergence on each of some race windows, and the weights that were scored."""
    scores, quantized, seconds = _scored(loaded, trial, windows, calibration, siblings)
    keep(loaded, trial, quantized, seconds)
    return scores, quantized


def _scored(
    loaded: LoadedModel,
    trial: Trial,
    windows: RaceWindows,
    calibration: Data | None,
    siblings: Sequence[Trial],
) -> tuple[list[float], Quantized, float]:
    scored = windows if isinstance(windows, Tensor) else list(chain.from_iterable(windows))
    reference = loaded.reference(("race", loaded.key, content_key(scored)), scored, halved=True)
    quantized, seconds = quantize_trial(loaded, trial, calibration, siblings)
    model = quantized.model(loaded.original)
    with phase("eval"):
        scores = loaded.score(model, reference, stop_early=False, name=quantized.name(trial))
    means, counts = reference.layout.window_means(scores.kl)
    if not isinstance(windows, Tensor):
        sizes = [len(chats) for chats in windows]
        parts = zip((means * counts).split(sizes), counts.split(sizes), strict=True)
        means = torch.stack([total.sum() / count.sum() for total, count in parts])
    return language.worst_if_broken(means).tolist(), quantized, seconds


@torch.no_grad()
def screen(
    loaded: LoadedModel, trials: Sequence[Trial], validation: Data, reserved: int
) -> list[float | None]:
    """For uncalibrated `woq` and `comb`: relative output error on a few rows of each layer, averaged."""
    methods = [method_of(loaded, trial) for trial in trials]
    families: dict[object, list[int]] = {}
    for place, (trial, method) in enumerate(zip(trials, methods, strict=True)):
        if isinstance(method, CodebookMethod) and trial.calibration is None and not trial.method.rotate:
            families.setdefault((trial.layers, trial.method.clip, trial.method.group_size), []).append(place)

    signs: list[float | None] = [None] * len(trials)
    for places in families.values():
        first = trials[places[0]]
        windows = race_windows(loaded, first, validation, reserved)[-_SCREEN_WINDOWS:]
        if not len(windows):
            continue
        layers = layers_of(loaded, first)
        inputs = model_inputs(windows if isinstance(windows, Tensor) else list(chain.from_iterable(windows)))
        powers = statistics.input_powers(loaded.original.copy(), layers, inputs)
        for columns in sorted({layer.columns for layer in layers}):
            alike = [layer for layer in layers if layer.columns == columns]
            samples = [
                layer.matrix(loaded.original.model)[evenly_spaced(layer.rows, _SCREEN_ROWS)].to(loaded.device)
                for layer in alike
            ]
            rows = torch.cat(samples).float()
            power = torch.cat(
                [powers[layer].expand(len(s), -1) for layer, s in zip(alike, samples, strict=True)]
            )
            energy = (rows.square() * power).sum(dim=1).clamp(min=1e-30)
            for place in places:
                job = Job(alike[0], rows, trials[place].method.bits or 0)
                stored: Any = methods[place].quantize(
                    job
                )  # a kernel for each function would take long to compile
                error = ((stored.restore_plain() - rows).square() * power).sum(dim=1)
                signs[place] = (signs[place] or 0.0) + (error / energy).sum().item() / (
                    len(layers) * _SCREEN_ROWS
                )
    return signs
