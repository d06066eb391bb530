"""Quick looks at a trial on validation text, for a search to drop the losers by."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quant.algorithms.calibration import statistics
from quant.config.trial import Trial
from quant.data import Data
from quant.data.corpus import evenly_spaced
from quant.errors import InputError
from quant.methods.codebook import CodebookMethod
from quant.methods.contract import Job
from quant.metrics import language
from quant.progress import phase
from quant.runtime.evaluator import TextEvaluator, make_evaluator, token_batches
from quant.runtime.loaded_model import LoadedModel
from quant.runtime.quantizer import keep, layers_of, method_of, quantize_trial

RACE_WINDOW = 128
_SCREEN_WINDOWS = 4
_SCREEN_ROWS = 16


def race_windows(loaded: LoadedModel, trial: Trial, validation: Data, reserved: int) -> Tensor:
    """Short windows in a seeded order, cut from the full windows that calibration's `reserved` leave."""
    evaluator = make_evaluator(trial, loaded, validation)
    if not isinstance(evaluator, TextEvaluator):
        raise InputError("a search needs a text model")
    full = evaluator.cut(validation, "the validation text")
    free = torch.ones(len(full), dtype=torch.bool)
    free[evenly_spaced(len(full), reserved)] = False
    each = int(trial.eval.bos == "window")
    body = min(RACE_WINDOW, full.shape[1]) - each
    pieces = full[free, each:].unfold(1, body, body).flatten(0, 1)
    pieces = torch.cat([full[:1, :each].expand(len(pieces), each), pieces], dim=1)
    return pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(trial.seed))]


def race(
    loaded: LoadedModel, trial: Trial, windows: Tensor, calibration: Data | None, siblings: Sequence[Trial]
) -> list[float]:
    """The KL divergence on each of some race windows."""
    if not len(windows):
        return []
    key = ("race", loaded.key, windows.numpy().tobytes())
    reference = loaded.reference(key, windows)
    quantized, seconds = quantize_trial(loaded, trial, calibration, siblings)
    model = quantized.model(loaded.original)
    with phase("eval"):
        scores = loaded.score(model, reference, stop_early=False)
    keep(loaded, trial, quantized, seconds)
    return language.window_means(scores.kl).tolist()


@torch.no_grad()
def screen(
    loaded: LoadedModel, trials: Sequence[Trial], validation: Data, reserved: int
) -> list[float | None]:
    """For uncalibrated `woq` and `comb`: relative output error on a few rows of each layer, averaged."""
    methods = [method_of(loaded, trial) for trial in trials]
    families: dict[object, list[int]] = {}
    for place, (trial, method) in enumerate(zip(trials, methods, strict=True)):
        if isinstance(method, CodebookMethod) and trial.calibration is None:
            families.setdefault((trial.layers, trial.method.clip, trial.method.group_size), []).append(place)

    signs: list[float | None] = [None] * len(trials)
    for places in families.values():
        first = trials[places[0]]
        windows = race_windows(loaded, first, validation, reserved)[-_SCREEN_WINDOWS:]
        if not len(windows):
            continue
        layers = layers_of(loaded, first)
        powers = statistics.input_powers(loaded.original.copy(), layers, token_batches(windows))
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
