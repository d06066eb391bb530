"""One model on one dataset under one protocol: its inputs, its reference and how it is scored."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from quant.config.measurement import Measurement
from quant.config.trial import Trial
from quant.data import Data, SpeechData, TextData
from quant.data.corpus import evenly_spaced
from quant.data.windows import cut_windows
from quant.errors import InputError
from quant.metrics import language, latency, speech
from quant.progress import phase
from quant.runtime.loaded_model import LoadedModel

Batch = dict[str, Tensor]


class Evaluator(ABC):
    """Cheap to make: whatever it works out lives in the worker's cache."""

    def __init__(self, trial: Trial, loaded: LoadedModel) -> None:
        self.trial, self.loaded, self.preprocessor, self.cache = (
            trial,
            loaded,
            loaded.preprocessor,
            loaded.cache,
        )
        self.reference_key = (trial.model.fingerprint, trial.dataset_fingerprint, trial.protocol, trial.dtype)

    @abstractmethod
    def check(self, skeleton: Any, calibration: Data | None) -> None:
        """Raises `InputError` for what would fail every trial."""

    @abstractmethod
    def calibration_batches(self, calibration: Data) -> list[Batch]:
        """The model's inputs on the calibration data."""

    @abstractmethod
    def reference(self) -> Any:
        """The unquantized model's pass, made once."""

    @abstractmethod
    def score(self, into: Measurement, model: nn.Module | None, reference: Any) -> None:
        """Fills in a row's quality. None for a model stands for the reference's own."""

    def kl_noise(self, compute_dtype: torch.dtype) -> float | None:
        """The KL that the types of the reference and the trial cause by themselves, where KL is measured."""
        return None

    @abstractmethod
    def probe(self, into: Measurement, model: nn.Module) -> None:
        """Fills in a row's time and memory."""


class TextEvaluator(Evaluator):
    def __init__(self, trial: Trial, loaded: LoadedModel, data: TextData) -> None:
        super().__init__(trial, loaded)
        self.data = data

    def cut(self, data: Data, label: str, max_tokens: int | None = None) -> Tensor:
        """A text in this protocol's windows."""
        assert isinstance(data, TextData) and self.trial.eval.window
        settings = (self.trial.eval.window, self.trial.eval.bos, max_tokens)
        key = ("windows", self.trial.model.fingerprint, data.fingerprint, settings)
        return self.cache.get(
            key, lambda: cut_windows(self.preprocessor, data.text, *settings, label), _nbytes
        )

    @property
    def windows(self) -> Tensor:
        return self.cut(self.data, f"dataset {self.trial.dataset.name}", self.trial.eval.max_tokens)

    def check(self, skeleton: Any, calibration: Data | None) -> None:
        largest, known = int(self.windows.max()), skeleton.get_input_embeddings().weight.shape[0]
        if largest >= known:
            raise InputError(
                f"model {self.trial.model.name}: its tokenizer gives token {largest}, but it knows only {known}"
            )
        if calibration is not None:
            self.cut(calibration, "the calibration text")

    def calibration_batches(self, calibration: Data) -> list[Batch]:
        assert self.trial.calibration
        windows = self.cut(calibration, "the calibration text")
        return token_batches(windows[evenly_spaced(len(windows), self.trial.calibration.windows)])

    def reference(self) -> language.Reference:
        return self.loaded.reference(self.reference_key, self.windows)

    def score(self, into: Measurement, model: nn.Module | None, reference: language.Reference) -> None:
        language.record(
            into, reference.scores if model is None else self.loaded.score(model, reference), reference
        )

    def kl_noise(self, compute_dtype: torch.dtype) -> float:
        return max(self.loaded.kl_noise(dtype, self.windows) for dtype in {self.loaded.dtype, compute_dtype})

    def probe(self, into: Measurement, model: nn.Module) -> None:
        limit, graphs = self.trial.model.max_positions, self.trial.eval.cuda_graphs
        latency.probe(into, model, self.windows, limit, cuda_graphs=graphs)


class SpeechEvaluator(Evaluator):
    def __init__(self, trial: Trial, loaded: LoadedModel, data: SpeechData) -> None:
        super().__init__(trial, loaded)
        self.clips = data.clips

    def check(self, skeleton: Any, calibration: Data | None) -> None:
        speech.language_options(skeleton.generation_config, self.trial.eval.language)

    def _teacher_forced(self, clip: Any) -> Batch:
        tokenizer = self.preprocessor.tokenizer
        tokenizer.set_prefix_tokens(
            language=self.trial.eval.language, task="transcribe", predict_timestamps=False
        )
        # Corpora such as LibriSpeech are in capitals, which the model never writes.
        text = clip.transcript.capitalize() if clip.transcript.isupper() else clip.transcript
        ids = tokenizer(f" {text}", return_tensors="pt")["input_ids"][:, :-1]
        return {
            "input_features": speech.features(self.preprocessor, clip, whole=False)[0]["input_features"],
            "decoder_input_ids": ids[:, : self.trial.model.max_positions],
        }

    def calibration_batches(self, calibration: Data) -> list[Batch]:
        assert isinstance(calibration, SpeechData)
        return [self._teacher_forced(clip) for clip in calibration.clips]

    def _transcribe(self, model: nn.Module, reference: speech.Transcription | None) -> speech.Transcription:
        return speech.score(model, self.preprocessor, self.clips, self.trial.eval.language, reference)

    def reference(self) -> speech.Transcription:
        def run() -> speech.Transcription:
            with phase("reference"):
                return self._transcribe(self.loaded.original.copy(), None)

        return self.cache.get(self.reference_key, run, lambda _: 0)

    def score(self, into: Measurement, model: nn.Module | None, reference: speech.Transcription) -> None:
        speech.record(into, reference if model is None else self._transcribe(model, reference), reference)

    def probe(self, into: Measurement, model: nn.Module) -> None:
        inputs = self._teacher_forced(self.clips[0])
        limit, graphs = self.trial.model.max_positions, self.trial.eval.cuda_graphs
        latency.probe(into, model, inputs["decoder_input_ids"], limit, inputs["input_features"], graphs)


def make_evaluator(trial: Trial, loaded: LoadedModel, data: Data) -> Evaluator:
    """The evaluator of a trial, on the data that is scored or on its calibration data."""
    if data.kind != trial.model.kind:
        raise InputError(
            f"{trial.model.name} is a {trial.model.kind} model, but {trial.dataset.name} is {data.kind}"
        )
    if isinstance(data, TextData):
        return TextEvaluator(trial, loaded, data)
    return SpeechEvaluator(trial, loaded, data)


def token_batches(windows: Tensor) -> list[Batch]:
    """Windows of token ids as a model's inputs, about 2048 tokens at a time."""
    return [{"input_ids": ids} for ids in torch.split(windows, max(1, 2048 // windows.shape[1]))]


def _nbytes(value: Any) -> int:
    return value.nbytes
