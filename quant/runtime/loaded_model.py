"""The model that a worker holds, and the unquantized passes that its trials are compared with."""

import math
import weakref
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch import nn

from quant.cache import Cache
from quant.config.trial import Trial, digest
from quant.crew import once
from quant.metrics import language
from quant.metrics.layout import Windows, content_key, first_windows, scored_positions, widest
from quant.models.card import leave_card_unread
from quant.models.loading import load_preprocessor, load_weights, stored_dtype
from quant.models.original import Original
from quant.models.sources import fetch_model
from quant.products import accurate_to
from quant.progress import phase
from quant.targets.gguf.template import use_template


def model_key(trial: Trial) -> tuple[object, ...]:
    """Trials with the same key run on the same loaded model."""
    model = trial.model
    template = model.gguf_template, model.gguf_fingerprint
    return (
        model.fingerprint,
        model.unfingerprinted,
        model.path,
        model.trust_remote_code,
        trial.dtype,
        template,
    )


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
        self.device, self.device_name, self.device_bytes = device, device_name, device_bytes
        self.cache = cache
        self.on_device = Cache(0)
        """What stays in a GPU's memory for later trials. Its budget is known once the model is loaded."""

    @cached_property
    def preprocessor(self) -> Any:
        return load_preprocessor(self.model, fetch_model(self.model, weights=False))

    @cached_property
    def original(self) -> Original:
        with phase("load"):
            model, held_dtype = load_weights(self.model, fetch_model(self.model), self.dtype)
            if self.model.card is None:
                leave_card_unread(model)
            if self.device.type == "cuda":
                torch.cuda.empty_cache()  # so that weights which stay do not split the allocator's old blocks
            original = Original(model, held_dtype, self.dtype, self.device, self.device_bytes)
        use_template(original.model, self.model, weakref.ref(original.model))
        self.on_device.budget_bytes = original.spare_bytes
        return original

    def kl_noise(self, dtype: torch.dtype, windows: Windows) -> float:
        """The KL that computing in this type causes by itself, without any quantization."""

        def measure() -> float:
            original = wide = self.original
            if original.held_dtype != (stored_dtype(fetch_model(self.model)) or original.held_dtype):
                # Its weights were rounded as they were loaded.
                model, held_dtype = load_weights(self.model, fetch_model(self.model), torch.float32)
                wide = Original(model, held_dtype, torch.float32, self.device, original.trial_bytes)
            return language.noise(wide, original, dtype, first)

        if dtype == torch.float32:
            return 0.0
        first = first_windows(windows)
        name = self._name(f"noise in {dtype}", first)
        return self.cache.get(name, lambda: once(name, measure), lambda _: 0)

    def _name(self, work: str, windows: Windows) -> str:
        return digest(
            [work, repr(self.key), widest(windows), xxhash.xxh3_128_hexdigest(content_key(windows))]
        )

    def reference(self, key: Hashable, windows: Windows, halved: bool = False) -> language.Reference:
        """The unquantized model's pass over some windows, which is made once and kept on a GPU that has room."""
        original: Any = self.original
        width = original.model.get_output_embeddings().in_features
        size = scored_positions(windows) * width * (8 if self.dtype == torch.float32 else 2)
        stays = size <= self.on_device.budget_bytes / 2

        def run() -> language.Reference:
            with phase("reference"), accurate_to("float32"):
                self.on_device.make_room(size * stays)
                model = original.copy()
                batching = language.Batching.fitting(original, model, widest(windows))
                return language.run_reference(
                    model,
                    windows,
                    batching,
                    self.device if stays else "cpu",
                    self._name("reference", windows),
                    halved,
                )

        return (self.on_device if stays else self.cache).get(key, run, lambda found: found.nbytes)

    def score(
        self,
        model: nn.Module,
        reference: language.Reference,
        stop_early: bool = True,
        name: str | None = None,
    ) -> language.Scores:
        """Scores a copy of the model against a reference. `name` is that of its weights."""
        original: Any = self.original
        batching = language.Batching.fitting(original, model, max(reference.layout.widths))
        with accurate_to("float32"):
            return language.score(
                model, reference, original.model.get_output_embeddings(), batching, stop_early, name
            )
