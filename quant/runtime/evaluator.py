"""One model on one dataset under one protocol: its inputs, its reference and how it is scored."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quant.config.measurement import Measurement
from quant.config.trial import Trial
from quant.data import ChatData, Data, MixedData, SpeechData, TextData
from quant.data.words import BY_CHARACTER
from quant.errors import InputError
from quant.metrics import language, latency, speech
from quant.metrics.kinds import kl_by_kind
from quant.metrics.layout import Windows
from quant.metrics.tasks import load_tasks, score_tasks
from quant.progress import phase
from quant.runtime.answering import score_answers
from quant.runtime.loaded_model import LoadedModel
from quant.runtime.tokens import Batch, TokenSource, token_source


class Evaluator(ABC):
    """Cheap to make: whatever it works out lives in the worker's cache."""

    def __init__(self, trial: Trial, loaded: LoadedModel) -> None:
        self.trial, self.loaded, self.preprocessor, self.cache = (
            trial,
            loaded,
            loaded.preprocessor,
            loaded.cache,
        )
        template = trial.inputs.get("chat_template")
        content = (trial.model.fingerprint, template, trial.dataset_fingerprint)
        self.reference_key = (*content, trial.protocol, trial.dtype)

    @abstractmethod
    def check(self, skeleton: Any, calibration: Data | None) -> None:
        """Raises `InputError` for what would fail every trial. An uncalibrated trial's `calibration` is raced on."""

    def _check_tokens(self, skeleton: Any, tokenizer: Any, parts: Iterable[Any], label: str) -> None:
        """Names a token that the tokenizer gives and the model has no row for."""
        tables = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
        known = min(table.weight.shape[0] for table in tables)
        if (largest := max((int(ids.max()) for ids in parts), default=0)) >= known:
            raise InputError(
                f"model {self.trial.model.name}: its tokenizer gives token {largest}, but it knows only {known}. "
                f"That token is {tokenizer.convert_ids_to_tokens(largest)!r}, in {label}"
            )

    @abstractmethod
    def calibration_batches(self, calibration: Data) -> list[Batch]:
        """The model's inputs on the calibration data."""

    @abstractmethod
    def reference(self) -> Any:
        """The unquantized model's pass, made once."""

    @abstractmethod
    def score(
        self, into: Measurement, model: nn.Module | None, reference: Any, name: str | None = None
    ) -> None:
        """Fills in a row's quality. None for a model stands for the reference's own. A crew knows it by its `name`."""

    def run_tasks(self, into: Measurement, model: nn.Module) -> None:  # noqa: B027
        """Fills in a working row's tasks, where the model's kind has them."""

    def reply(self, into: Measurement, model: nn.Module | None, name: str | None = None) -> None:  # noqa: B027
        """The same for its replies. The model and its name are as in `score`."""

    def kl_noise(self, compute_dtype: torch.dtype) -> float | None:
        """The KL that the types of the reference and the trial cause by themselves, where KL is measured."""
        return None

    @abstractmethod
    def probe(self, into: Measurement, model: nn.Module) -> None:
        """Fills in a row's time and memory."""


class TextEvaluator(Evaluator):
    """Scores a language model on text or on chats."""

    def __init__(self, trial: Trial, loaded: LoadedModel, data: TextData | ChatData | MixedData) -> None:
        super().__init__(trial, loaded)
        self.source = token_source(trial, loaded, data, f"dataset {trial.dataset.name}")

    @property
    def windows(self) -> Windows:
        return self.source.scored()

    def _other(self, calibration: Data) -> TokenSource:
        return token_source(self.trial, self.loaded, calibration, "the calibration text")

    def check(self, skeleton: Any, calibration: Data | None) -> None:
        if (settings := self.trial.eval).tasks:
            load = partial(load_tasks, settings.tasks, self.preprocessor, settings.task_metadata)
            self.cache.get(("tasks load", self.loaded.key, settings), lambda: bool(load()), lambda _: 0)
        if scored := self.source.given:
            self._check_tokens(skeleton, self.preprocessor, _ids(scored.scored()), scored.label)
        if calibration is not None and (other := self._other(calibration).given):
            if source := self.trial.calibration:
                used: Sequence[Any] = [batch["input_ids"] for batch in other.calibration(source.windows)]
            else:
                used = _ids(other.everything())
            self._check_tokens(skeleton, self.preprocessor, used, other.label)

    def calibration_batches(self, calibration: Data) -> list[Batch]:
        assert self.trial.calibration
        return self._other(calibration).calibration(self.trial.calibration.windows)

    def reference(self) -> language.Reference:
        return self.loaded.reference(self.reference_key, self.windows)

    def score(
        self,
        into: Measurement,
        model: nn.Module | None,
        reference: language.Reference,
        name: str | None = None,
    ) -> None:
        scores = reference.scores if model is None else self.loaded.score(model, reference, name=name)
        language.record(into, scores, reference)
        if (kinds := self.source.kinds()) and into.status == "ok":
            into.kl_by_kind = kl_by_kind(scores.kl, reference.layout, kinds)
        if remark := self.source.remark():
            into.note(remark)

    def run_tasks(self, into: Measurement, model: nn.Module) -> None:
        if (settings := self.trial.eval).tasks:
            options = settings.task_limit, settings.task_chat_template, settings.task_metadata
            into.task_scores = score_tasks(model, self.preprocessor, settings.tasks, *options)

    def reply(self, into: Measurement, model: nn.Module | None, name: str | None = None) -> None:
        if self.trial.eval.answers:
            score_answers(into, self.trial, self.loaded, self.source.data, model, name)

    def kl_noise(self, compute_dtype: torch.dtype) -> float:
        return max(self.loaded.kl_noise(dtype, self.windows) for dtype in {self.loaded.dtype, compute_dtype})

    def probe(self, into: Measurement, model: nn.Module) -> None:
        limit, graphs = self.trial.model.max_positions, self.trial.eval.cuda_graphs
        tokens = torch.cat(
            [torch.as_tensor(ids).flatten() for ids in _ids(self.windows)[: latency.PROMPT_TOKENS]]
        )
        latency.probe(into, model, tokens, limit, cuda_graphs=graphs)


def _ids(windows: Windows) -> Sequence[Any]:
    return [windows] if isinstance(windows, Tensor) else [chat.ids for chat in windows]


class SpeechEvaluator(Evaluator):
    def __init__(self, trial: Trial, loaded: LoadedModel, data: SpeechData) -> None:
        super().__init__(trial, loaded)
        self.clips = data.clips

    def check(self, skeleton: Any, calibration: Data | None) -> None:
        speech.language_options(skeleton.generation_config, self.trial.eval.language)
        for clip in (self.clips[0], *(calibration.clips if isinstance(calibration, SpeechData) else ())):
            label = f"the transcript of {clip.name}"
            self._check_tokens(skeleton, self.preprocessor.tokenizer, [self._transcript_ids(clip)], label)

    def _transcript_ids(self, clip: Any) -> Tensor:
        tokenizer = self.preprocessor.tokenizer
        tokenizer.set_prefix_tokens(
            language=self.trial.eval.language, task="transcribe", predict_timestamps=False
        )
        # Corpora such as LibriSpeech are in capitals, which the model never writes.
        text = clip.transcript.capitalize() if clip.transcript.isupper() else clip.transcript
        ids = tokenizer(f" {text}", return_tensors="pt")["input_ids"][:, :-1]
        return ids[:, : self.trial.model.max_positions]

    def _teacher_forced(self, clip: Any) -> Batch:
        return {
            "input_features": speech.features(self.preprocessor, clip, whole=False)[0]["input_features"],
            "decoder_input_ids": self._transcript_ids(clip),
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

    def score(
        self,
        into: Measurement,
        model: nn.Module | None,
        reference: speech.Transcription,
        name: str | None = None,
    ) -> None:
        speech.record(into, reference if model is None else self._transcribe(model, reference), reference)
        if self.trial.eval.language.lower() in BY_CHARACTER:
            into.note("Its error rate counts characters, as is the custom in this language.")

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
    if isinstance(data, SpeechData):
        return SpeechEvaluator(trial, loaded, data)
    return TextEvaluator(trial, loaded, data)
