"""The model that a worker holds, and the quantized weights that it makes from it."""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from quant.cache import Cache
from quant.data import Data
from quant.errors import InputError
from quant.hardware import library_versions
from quant.layers import Layer, find_layers
from quant.loading import load_preprocessor, load_weights
from quant.methods.comb import Comb, fit_together
from quant.methods.contract import Method, method_class
from quant.metrics.memory import held_bytes
from quant.pipeline import Calibration, Original, Quantized, quantize_layers
from quant.sources import fetch_model
from quant.subject import Subject, make_subject
from quant.trial import Trial, digest

# The trial that fits its siblings waits for them, and must still end within its timeout.
_MAX_SIBLINGS = 18


def bench_key(trial: Trial) -> tuple[object, ...]:
    """Trials with the same key run on the same loaded model."""
    return trial.model.fingerprint, trial.model.path, trial.model.trust_remote_code, trial.dtype


class Workbench:
    """One model in one dtype. Its weights stay in host memory, and are loaded when first needed."""

    def __init__(self, trial: Trial, device: torch.device, device_name: str, cache: Cache) -> None:
        self.key, self.model, self.dtype = bench_key(trial), trial.model, getattr(torch, trial.dtype)
        self.device, self.device_name, self.cache = device, device_name, cache

    @cached_property
    def preprocessor(self) -> Any:
        return load_preprocessor(self.model, fetch_model(self.model, weights=False))

    @cached_property
    def original(self) -> Original:
        model, held_dtype = load_weights(self.model, fetch_model(self.model), self.dtype)
        return Original(model, held_dtype, self.dtype, self.device)

    def subject(self, trial: Trial, data: Data) -> Subject:
        return make_subject(trial, self.preprocessor, self.cache, data)

    def layers(self, trial: Trial) -> list[Layer]:
        return [] if trial.method.method == "base" else find_layers(self.original.model, trial.layers)

    def method(self, trial: Trial) -> Method:
        cls = method_class(trial.method, trial.implementation)
        return cls(trial.method, self.device, self.dtype, trial.seed, trial.eval.kernel)

    def calibration(self, trial: Trial, data: Data | None) -> Calibration | None:
        if trial.calibration is None:
            return None
        if data is None or data.fingerprint != trial.calibration_fingerprint:
            raise InputError("the calibration data is not that which the trial was planned with")
        protocol = [trial.calibration.windows, trial.eval.window, trial.eval.bos, trial.eval.language]
        # Sums come out a little differently on other hardware or threads, and rounding magnifies that.
        machine = [self.device_name, torch.get_num_threads(), library_versions()]
        key = digest(
            [
                trial.model.fingerprint,
                trial.dtype,
                trial.layers.changed(),
                data.fingerprint,
                protocol,
                machine,
            ]
        )
        return Calibration(self.subject(trial, data).calibration_batches(data), key)

    def quantize(
        self, trial: Trial, calibration: Data | None, siblings: Sequence[Trial] = ()
    ) -> tuple[Quantized, float]:
        """A trial's stored weights and the seconds that they took, with its share of a joint fit."""
        if kept := self.cache.pop(("quantized", trial.trial_id)):
            return kept
        layers = self.layers(trial)
        if _fit_family(trial) and ("fitted", trial.trial_id) not in self.cache:
            self._fit_ahead(trial, siblings, layers)
        method, seconds = self.cache.pop(("fitted", trial.trial_id)) or (self.method(trial), 0.0)
        start = time.perf_counter()
        quantized = quantize_layers(self.original, layers, method, self.calibration(trial, calibration))
        return quantized, seconds + time.perf_counter() - start

    def keep(self, trial: Trial, quantized: Quantized, seconds: float) -> None:
        """Holds stored weights in host memory until the trial is raced again or run."""
        weights = [stored.cpu() for stored in quantized.weights.values()]
        self.cache.put(("quantized", trial.trial_id), (quantized, seconds), held_bytes(*weights))

    def _fit_ahead(self, trial: Trial, siblings: Sequence[Trial], layers: list[Layer]) -> None:
        others = {
            other.trial_id: other
            for other in siblings
            if _fit_family(other) == _fit_family(trial)
            and other.trial_id != trial.trial_id
            and not any((kind, other.trial_id) in self.cache for kind in ("fitted", "quantized"))
        }
        trials = [*list(others.values())[:_MAX_SIBLINGS], trial]
        methods = [method for method in map(self.method, trials) if isinstance(method, Comb)]
        start = time.perf_counter()
        fit_together(methods, layers, self.original.weight)
        share = (time.perf_counter() - start) / len(trials)
        for member, method in zip(trials, methods, strict=True):
            size = sum(4 * grid.scale.nbytes for grid in method.fitted.values())
            self.cache.put(("fitted", member.trial_id), (method, share), size)


def _fit_family(trial: Trial) -> tuple[object, ...] | None:
    """Equal for trials that are fitted on the same sorted rows."""
    if trial.method.method != "comb" or trial.calibration is not None:
        return None
    return bench_key(trial), trial.layers, trial.method.clip, trial.method.group_size
