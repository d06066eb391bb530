"""The model that a worker holds, and the quantized weights that it makes from it."""

import math
import time
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from quant.algorithms.calibration.shared import Calibration
from quant.cache import Cache
from quant.config.hardware import library_versions
from quant.config.trial import Trial, digest
from quant.data import Data
from quant.errors import InputError
from quant.methods.contract import Method, method_class
from quant.metrics import language
from quant.metrics.memory import held_bytes
from quant.models.layers import Layer, find_layers
from quant.models.loading import load_preprocessor, load_weights, stored_dtype
from quant.models.original import Original
from quant.models.sources import fetch_model
from quant.progress import phase
from quant.runtime.evaluator import Evaluator, make_evaluator
from quant.runtime.pipeline import Quantized, quantize_layers

# The trial that fits its siblings waits for them, and must still end within its timeout.
_MAX_SIBLINGS = 18


def model_key(trial: Trial) -> tuple[object, ...]:
    """Trials with the same key run on the same loaded model."""
    return trial.model.fingerprint, trial.model.path, trial.model.trust_remote_code, trial.dtype


class LoadedModel:
    """One model in one dtype. Its weights are loaded when they are first needed."""

    def __init__(
        self,
        trial: Trial,
        device: torch.device,
        device_name: str,
        cache: Cache,
        device_bytes: float = math.inf,
    ) -> None:
        self.key, self.model, self.dtype = model_key(trial), trial.model, getattr(torch, trial.dtype)
        self.device, self.device_name, self.cache, self.device_bytes = (
            device,
            device_name,
            cache,
            device_bytes,
        )
        self.on_device = Cache(0)
        """What stays in a GPU's memory for later trials. Its budget is known once the model is loaded."""

    @cached_property
    def preprocessor(self) -> Any:
        return load_preprocessor(self.model, fetch_model(self.model, weights=False))

    @cached_property
    def original(self) -> Original:
        with phase("load"):
            model, held_dtype = load_weights(self.model, fetch_model(self.model), self.dtype)
            if self.device.type == "cuda":
                torch.cuda.empty_cache()  # so that weights which stay do not split the allocator's old blocks
            original = Original(model, held_dtype, self.dtype, self.device, self.device_bytes)
        self.on_device.budget_bytes = original.spare_bytes
        return original

    def kl_noise(self, dtype: torch.dtype, windows: Tensor) -> float:
        """The KL that computing in this type causes by itself, without any quantization."""

        def measure() -> float:
            original = wide = self.original
            if original.held_dtype != (stored_dtype(fetch_model(self.model)) or original.held_dtype):
                # Its weights were rounded as they were loaded.
                model, held_dtype = load_weights(self.model, fetch_model(self.model), torch.float32)
                wide = Original(model, held_dtype, torch.float32, self.device, original.trial_bytes)
            return language.noise(wide, original, dtype, windows)

        if dtype == torch.float32:
            return 0.0
        first = windows[: language.FIRST_WINDOWS].numpy().tobytes()
        return self.cache.get(("noise", self.key, dtype, first), measure, lambda _: 0)

    def reference(self, key: Hashable, windows: Tensor) -> language.Reference:
        """The unquantized model's pass over some windows, which is made once and kept on a GPU that has room."""
        original: Any = self.original
        width = original.model.get_output_embeddings().in_features
        size = windows.numel() * width * (8 if self.dtype == torch.float32 else 2)
        stays = size <= self.on_device.budget_bytes / 2

        def run() -> language.Reference:
            with phase("reference"):
                self.on_device.make_room(size * stays)
                model = original.copy()
                batching = language.Batching.fitting(original, model, windows.shape[1])
                return language.run_reference(model, windows, batching, self.device if stays else "cpu")

        return (self.on_device if stays else self.cache).get(key, run, lambda found: found.nbytes)

    def score(
        self, model: nn.Module, reference: language.Reference, stop_early: bool = True
    ) -> language.Scores:
        """Scores a copy of the model against a reference."""
        original: Any = self.original
        batching = language.Batching.fitting(original, model, reference.windows.shape[1])
        return language.score(model, reference, original.model.get_output_embeddings(), batching, stop_early)

    def evaluator(self, trial: Trial, data: Data) -> Evaluator:
        return make_evaluator(trial, self, data)

    def layers(self, trial: Trial) -> list[Layer]:
        return find_layers(self.original.model, trial.layers) if trial.method.quantizes else []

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
        return Calibration(self.evaluator(trial, data).calibration_batches(data), key, self.on_device)

    def quantize(
        self,
        trial: Trial,
        calibration: Data | None,
        siblings: Sequence[Trial] = (),
        known_widths: Mapping[str, int] | None = None,
    ) -> tuple[Quantized, float]:
        """A trial's stored weights and the seconds that they took, with its share of a joint fit."""
        if kept := self.on_device.pop(key := ("quantized", trial.trial_id)) or self.cache.pop(key):
            return kept
        layers, data = self.layers(trial), self.calibration(trial, calibration)
        method = self.cache.pop(("fitted", trial.trial_id))
        others = {} if method else self._unfitted(trial, siblings)
        method = method or self.method(trial)
        start = time.perf_counter()
        with phase("quantize"):
            quantized = quantize_layers(
                self.original, layers, method, data, list(others.values()), known_widths
            )
        seconds = time.perf_counter() - start + method.shared_seconds
        for trial_id, other in reversed(others.items()):  # so that the next to run is the last to be dropped
            seconds -= other.shared_seconds
            size = sum(4 * grid.scale.nbytes for grid in other.fitted.values())  # type: ignore[attr-defined]
            self.cache.offer(("fitted", trial_id), other, size)
        return quantized, seconds

    def keep(self, trial: Trial, quantized: Quantized, seconds: float) -> None:
        """Holds stored weights until the trial is raced again or run, on the device while it has room."""
        key, weights = ("quantized", trial.trial_id), quantized.weights.values()
        size = held_bytes(*weights)
        if size <= self.on_device.unused:
            self.on_device.offer(key, (quantized, seconds), size)
        elif size <= self.cache.room:
            for stored in weights:
                stored.cpu()
            self.cache.offer(key, (quantized, seconds), size)

    def _unfitted(self, trial: Trial, siblings: Sequence[Trial]) -> dict[str, Method]:
        """The methods of the siblings that can share this trial's fit and have none yet, by `trial_id`."""
        others = {
            other.trial_id: other
            for other in siblings
            if trial.fit_key is not None
            and other.fit_key == trial.fit_key
            and other.trial_id != trial.trial_id
            and ("quantized", other.trial_id) not in self.on_device
            and not any((kind, other.trial_id) in self.cache for kind in ("fitted", "quantized"))
        }
        return {trial_id: self.method(other) for trial_id, other in list(others.items())[:_MAX_SIBLINGS]}
